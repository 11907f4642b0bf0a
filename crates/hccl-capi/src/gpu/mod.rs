//! The runtime's devices as NVIDIA GPUs, for `HCCL_DEVICE=cuda`. It has never run on one.

pub mod memory;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::{CStr, CString};
use std::sync::{LazyLock, Mutex};
use std::thread;

use hccl::internal::gpu::from_driver;
use hccl::{Communicator, Stream};
use hcomm::cuda as driver;
use hcomm::sys::fork::PerProcess;

use crate::acl::context;
use crate::acl::device::{self, Device};
use crate::failure::{Code, Failure, Result, unsupported};
use crate::lock;

/// What the process keeps of a device from its first use on.
struct Opened {
    gpu: driver::Device,
    name: CString,
    /// For the copies and fills that act at once.
    stream: Stream,
}

static OPENED: PerProcess<Mutex<BTreeMap<Device, &'static Opened>>> =
    PerProcess::new(Mutex::default);

thread_local! {
    /// Those that this thread's open group has made.
    static UNATTACHED: RefCell<Vec<(Communicator, usize)>> = const { RefCell::new(Vec::new()) };
}

impl From<driver::Error> for Failure {
    fn from(error: driver::Error) -> Self {
        from_driver(error).into()
    }
}

/// The first answer lasts, since memory and streams are of one kind or the other.
#[inline]
pub fn is_chosen() -> bool {
    static IS_CHOSEN: LazyLock<bool> =
        LazyLock::new(|| device::variable("HCCL_DEVICE").is_some_and(|kind| kind.trim() == "cuda"));
    *IS_CHOSEN
}

pub fn count() -> Result<u32> {
    Ok(driver::Device::count()? as u32)
}

pub fn refuse<T>(what: &str, advice: &str) -> Result<T> {
    Err(unsupported(format!("HCCL_DEVICE is cuda, which does not support {what}; {advice}")))
}

/// If there are more devices than GPUs, they take the GPUs in turn.
fn open(device: Device) -> Result<&'static Opened> {
    Ok(match lock(&OPENED).entry(device) {
        Entry::Occupied(entry) => entry.get(),
        Entry::Vacant(entry) => {
            let id = device::visible()?.get(device as usize).copied().unwrap_or(device);
            let gpu = driver::Device::open((id % count()?.max(1)) as usize)?;
            let stream = hccl::internal::gpu::run_on(Stream::new(), gpu)?;
            entry.insert(Box::leak(Box::new(Opened { gpu, name: gpu.name()?, stream })))
        }
    })
}

fn current() -> Result<&'static Opened> {
    open(context::device()?)
}

/// The model of the thread's GPU.
pub fn name() -> &'static CStr {
    current().map_or(c"CUDA", |opened| &opened.name)
}

pub fn run_on(stream: Stream, device: Device) -> Result<Stream> {
    Ok(hccl::internal::gpu::run_on(stream, open(device)?.gpu)?)
}

/// Runs what `queue` gives a stream of the thread's device, and waits for that.
pub fn now(queue: impl FnOnce(&Stream) -> hccl::Result<()>) -> Result {
    let stream = &current()?.stream;
    Ok(queue(stream).and_then(|()| stream.synchronize())?)
}

/// Gives new communicators their GPUs, if the devices are those. That waits for their other ranks, so
/// all do it side by side, and a thread that `is_in_group` leaves it to its next call of this.
pub fn attach<'a>(
    new: impl Iterator<Item = (&'a Communicator, Device)>,
    is_in_group: bool,
) -> Result {
    if !is_chosen() {
        return Ok(());
    }
    // A static destructor runs after the thread's storage has gone.
    let mut all = UNATTACHED.try_with(RefCell::take).unwrap_or_default();
    let mut outcome = Ok(());
    for (communicator, device) in new {
        let opened = open(device).inspect_err(|_| communicator.abort());
        outcome = outcome.and(opened.map(|it| all.push((communicator.clone(), it.gpu.index()))));
    }
    if is_in_group {
        UNATTACHED.set(all);
        return outcome;
    }
    thread::scope(|scope| {
        let threads = Vec::from_iter(all.iter().map(|(communicator, gpu)| {
            scope.spawn(|| Ok(communicator.attach(hccl::cuda::Device::open(*gpu)?)?))
        }));
        let panicked = |_| Err(Failure::new(Code::INTERNAL, "a bug in hccl; please report it"));
        threads.into_iter().map(|it| it.join().unwrap_or_else(panicked)).fold(outcome, Result::and)
    })
}
