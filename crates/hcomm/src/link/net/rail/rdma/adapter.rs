//! One endpoint's use of an RDMA device.

use std::net::IpAddr;
use std::sync::{Arc, Once};

use super::verbs::{Device, KeyedAddress, Registration};
use super::{Settings, Usage, ports};
use crate::error::Error;
use crate::log::{self, Level};
use crate::memory::{Heap, Pin};
use crate::sys::rdma::{SYSFS, entries};

pub(crate) struct Adapter {
    pub(super) device: Arc<Device>,
    rank: usize,
    pub is_required: bool,
    heap: &'static Heap,
    warning: Once,
}

impl Adapter {
    /// As [`open`](Self::open), but the outer result fails if RDMA is required.
    pub fn open_if_able(
        settings: &Settings,
        rank: usize,
        ip: IpAddr,
    ) -> Result<Result<Arc<Self>, String>, Error> {
        let adapter = Self::open(settings, rank, ip).map(Arc::new);
        match (&adapter, settings.usage) {
            (Err(why), Usage::Always) => return Err(Error::NoRdma(why.clone())),
            (Err(why), Usage::IfPossible) => {
                // On most machines that is no news.
                let has_none = entries::<String>(SYSFS.as_ref()).is_empty();
                let level = if has_none { Level::Info } else { Level::Warning };
                log_for(rank, level, || format!("using TCP between servers, not RDMA: {why}"));
            }
            _ => {}
        }
        Ok(adapter)
    }

    /// Opens the best port for the `rank` whose TCP address is `ip`, or tells why it cannot.
    pub(super) fn open(settings: &Settings, rank: usize, ip: IpAddr) -> Result<Self, String> {
        if settings.usage == Usage::Never {
            return Err("it is switched off".into());
        }
        // A container may see devices that it is not allowed to open.
        let mut ports = ports::choose(SYSFS.as_ref(), settings, Some(ip))?.into_iter();
        let mut open_next = || ports.next().map(|port| Device::open(port, settings));
        let device = match open_next().ok_or("it has no port")? {
            Ok(device) => device,
            Err(why) => std::iter::from_fn(open_next).find_map(Result::ok).ok_or(why)?,
        };
        Ok(Self {
            device: Arc::new(device),
            rank,
            is_required: settings.usage == Usage::Always,
            heap: Heap::get().map_err(|error| error.to_string())?,
            warning: Once::new(),
        })
    }

    pub fn port(&self) -> String {
        self.device.port.to_string()
    }

    /// The place of `len` bytes for this device and for peers, if they lie in a large allocation.
    /// That is registered whole on first use, and stays so until it is freed.
    pub(super) fn locate(&self, start: *const u8, len: usize) -> Option<[KeyedAddress; 2]> {
        let (address, keys) = self.heap.pin(start, len, self.id(), |start, len| {
            // SAFETY: `Heap::pin` gives a live allocation, and drops the pin before it is freed.
            let registration = unsafe { Registration::new(&self.device, start, len) };
            Some(Box::new(registration.inspect_err(|why| self.warn(why)).ok()?) as Box<dyn Pin>)
        })?;
        Some(KeyedAddress::both(address, keys))
    }

    pub fn log(&self, level: Level, line: impl FnOnce() -> String) {
        log_for(self.rank, level, line);
    }

    fn warn(&self, why: &str) {
        let line = || format!("RDMA will copy some buffers: {why}");
        self.warning.call_once(|| self.log(Level::Warning, line));
    }

    fn id(&self) -> usize {
        Arc::as_ptr(&self.device).addr()
    }
}

fn log_for(rank: usize, level: Level, line: impl FnOnce() -> String) {
    if log::enabled(level) {
        log::write(level, format_args!("rank {rank}: {}", line()));
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        self.heap.unpin(self.id());
    }
}
