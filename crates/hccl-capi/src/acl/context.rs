//! Contexts, which give a thread its device and its default stream.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::c_int;
use std::sync::Mutex;

use hccl::internal::Halt;
use hcomm::sys::fork::PerProcess;

use super::device::{self, Device};
use super::stream;
use crate::failure::{Code, Failure, Result, acl_call, require};
use crate::handles::{Handle, Handles, Held};
use crate::lock;
use crate::pointers::Out;

struct Context {
    device: Device,
    is_default: bool,
    halt: Halt,
    /// Made on first use.
    stream: Mutex<Option<Handle>>,
}

/// A device's own context. Its handle lasts, since threads that never set the device rely on it.
struct DefaultContext {
    handle: Handle,
    /// The calls of `aclrtSetDevice` that no `aclrtResetDevice` has undone.
    users: usize,
}

static CONTEXTS: Handles<Context> = Handles::new("context", 0x58);
static DEFAULTS: PerProcess<Mutex<BTreeMap<Device, DefaultContext>>> =
    PerProcess::new(Mutex::default);

thread_local! {
    static CURRENT: Cell<Option<Handle>> = const { Cell::new(None) };
}

fn create(device: Device, is_default: bool) -> Result<Handle> {
    CONTEXTS.insert(Context { device, is_default, halt: Halt::default(), stream: Mutex::new(None) })
}

fn with_default<T>(device: Device, act: impl FnOnce(&mut DefaultContext) -> T) -> Result<T> {
    Ok(act(match lock(&DEFAULTS).entry(device) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => {
            entry.insert(DefaultContext { handle: create(device, true)?, users: 0 })
        }
    }))
}

fn current() -> Result<(Handle, Held<'static, Context>)> {
    let handle = CURRENT.get().map_or_else(|| with_default(0, |context| context.handle), Ok)?;
    let destroyed = "this thread's context was destroyed, or is from before a fork; set a device or another context";
    Ok((handle, CONTEXTS.get(handle).map_err(|_| Failure::new(Code::CONTEXT, destroyed))?))
}

/// Waits for a context's default stream and ends it, without holding the context meanwhile.
fn retire_stream(context: Handle) -> Result {
    let stream = lock(&CONTEXTS.get(context)?.stream).take();
    if CURRENT.get() == Some(context) {
        CURRENT.set(None);
    }
    stream.map_or(Ok(()), stream::destroy)
}

/// The thread's device.
pub fn device() -> Result<Device> {
    Ok(current()?.1.device)
}

/// Whether the thread has chosen its device.
pub fn is_set() -> bool {
    CURRENT.get().is_some()
}

/// What a null stream means on this thread.
#[cold]
pub fn default_stream() -> Result<Handle> {
    let (_, context) = current()?;
    let mut stream = lock(&context.stream);
    match *stream {
        Some(handle) => Ok(handle),
        None => Ok(*stream.insert(stream::create(context.device, &context.halt)?)),
    }
}

/// A new stream of the thread's context.
pub(super) fn new_stream() -> Result<Handle> {
    let (_, context) = current()?;
    stream::create(context.device, &context.halt)
}

pub fn enter_default(device: Device) -> Result {
    with_default(device, |context| {
        context.users += 1;
        CURRENT.set(Some(context.handle));
    })
}

pub fn leave_default(device: Device) -> Result {
    let unused = with_default(device, |context| {
        context.users = context.users.saturating_sub(1);
        (context.users == 0).then_some(context.handle)
    })?;
    unused.map_or(Ok(()), retire_stream)
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtCreateContext(context: Out<Handle>, device: i32) -> c_int {
    acl_call("aclrtCreateContext", || {
        context.set_with("context", || {
            let handle = create(device::checked("deviceId", device)?, false)?;
            CURRENT.set(Some(handle));
            Ok(handle)
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtDestroyContext(context: Handle) -> c_int {
    acl_call("aclrtDestroyContext", || {
        let is_default = CONTEXTS.get(context)?.is_default;
        require!(!is_default, "this is a device's default context; call aclrtResetDevice instead");
        retire_stream(context)?;
        CONTEXTS.remove(context).map(drop)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtGetCurrentContext(context: Out<Handle>) -> c_int {
    acl_call("aclrtGetCurrentContext", || context.set("context", current()?.0))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtSetCurrentContext(context: Handle) -> c_int {
    acl_call("aclrtSetCurrentContext", || CONTEXTS.get(context).map(|_| CURRENT.set(Some(context))))
}
