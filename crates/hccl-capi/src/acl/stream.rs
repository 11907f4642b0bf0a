//! Streams.
//!
//! A thread that waits for a stream holds its handle. So a stream is drained or cancelled before
//! its handle is removed, and a removal never keeps other callers out for long.

use std::ffi::c_int;
use std::ops::Deref;
use std::sync::OnceLock;

use hccl::Stream;
use hccl::internal::{Halt, StreamExt};

use super::device::Device;
use super::{callback, capture, context, retired, time_limit};
use crate::failure::{self, Code, Failure, Printed, Result, acl_call, require};
use crate::handles::{Handle, Handles, Held};
use crate::pointers::Out;

pub struct DeviceStream {
    stream: Stream,
    pub device: Device,
    /// Its context's.
    pub(super) halt: Halt,
    /// Where callbacks run that must not hold up the stream.
    pub(super) aside: OnceLock<Box<Stream>>,
}

impl Deref for DeviceStream {
    type Target = Stream;

    #[inline(always)]
    fn deref(&self) -> &Stream {
        &self.stream
    }
}

impl DeviceStream {
    /// The stream, and the one beside it if there is one.
    pub(super) fn queues(&self) -> impl Iterator<Item = &Stream> {
        std::iter::once(&self.stream).chain(self.aside.get().map(Box::as_ref))
    }

    fn end_all(&self, end: fn(&Stream)) {
        // The one beside it first, whose callbacks would start as their waits end.
        self.aside.get().inspect(|aside| end(aside));
        end(&self.stream);
    }
}

pub(super) static STREAMS: Handles<DeviceStream> = Handles::new("stream", 0x51);

/// The handle that a stream argument means.
#[inline(always)]
pub fn resolve(stream: Handle) -> Result<Handle> {
    if stream == Handle::NULL { context::default_stream() } else { Ok(stream) }
}

/// The stream that an argument means.
#[inline(always)]
pub fn get(stream: Handle) -> Result<Held<'static, DeviceStream>> {
    STREAMS.get(resolve(stream)?)
}

/// An empty queue for work on `device`.
pub(super) fn new_queue(_device: Device, halt: &Halt) -> Result<Stream> {
    on_gpus!(crate::gpu::run_on(halt.stream(), _device));
    Ok(halt.stream())
}

pub(super) fn create(device: Device, halt: &Halt) -> Result<Handle> {
    failure::forget_what_was_said();
    let (stream, halt) = (new_queue(device, halt)?, halt.clone());
    STREAMS.insert(DeviceStream { stream, device, halt, aside: OnceLock::new() })
}

fn of_device(device: Device) -> impl Iterator<Item = Held<'static, DeviceStream>> {
    STREAMS.iter().map(|(_, stream)| stream).filter(move |stream| stream.device == device)
}

/// Drops the work of all the device's streams, and lets the halted ones take more. `meanwhile`
/// runs when they are empty and take none.
pub fn abort_all<T>(device: Device, meanwhile: impl FnOnce() -> T) -> T {
    failure::forget_what_was_said();
    // Otherwise one that waits for an event would go on as its record is dropped.
    let halts = Vec::from_iter(of_device(device).map(|stream| stream.halt.clone()));
    halts.iter().for_each(Halt::impose);
    of_device(device).for_each(|stream| stream.end_all(Stream::abort));
    let result = meanwhile();
    halts.iter().for_each(Halt::lift);
    result
}

/// What aborts and suspensions have dropped no longer fails or halts the device's streams.
pub fn excuse_all(device: Device) {
    failure::forget_what_was_said();
    of_device(device).for_each(|stream| stream.queues().for_each(Stream::excuse));
}

pub(super) fn destroy(handle: Handle) -> Result {
    let stream = STREAMS.get(handle)?;
    callback::unsubscribe(handle);
    capture::abandon(handle);
    // A callback may be what the stream is waiting for, and a synchronize would spoil a capture.
    if !callback::is_running() && !stream.is_capturing() {
        // Whoever wanted to know of a failure has synchronized.
        stream.queues().for_each(|queue| _ = queue.synchronize());
    }
    stream.stop_on_failure(false);
    drop(stream);
    drop(STREAMS.remove(handle)?);
    retired::sweep();
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtCreateStream(stream: Out<Handle>) -> c_int {
    acl_call("aclrtCreateStream", || stream.set_with("stream", context::new_stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtCreateStreamWithConfig(
    stream: Out<Handle>,
    _priority: u32,
    _flag: u32,
) -> c_int {
    acl_call("aclrtCreateStreamWithConfig", || stream.set_with("stream", context::new_stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtDestroyStream(stream: Handle) -> c_int {
    acl_call("aclrtDestroyStream", || destroy(stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtDestroyStreamForce(stream: Handle) -> c_int {
    acl_call("aclrtDestroyStreamForce", || {
        STREAMS.get(stream)?.end_all(Stream::cancel);
        destroy(stream)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtStreamAbort(stream: Handle) -> c_int {
    acl_call("aclrtStreamAbort", || {
        STREAMS.get(stream)?.end_all(Stream::abort);
        failure::forget_what_was_said();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtSynchronizeStream(stream: Handle) -> c_int {
    acl_call("aclrtSynchronizeStream", || Ok(get(stream)?.synchronize()?))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtSynchronizeStreamWithTimeout(stream: Handle, timeout: i32) -> c_int {
    acl_call("aclrtSynchronizeStreamWithTimeout", || {
        if get(stream)?.synchronize_within(time_limit(timeout)?)? {
            return Ok(());
        }
        let message = format!("the stream is still busy after {timeout} ms; synchronize it again");
        Err(Failure::new(Code::STILL_WAITING, message).printed(Printed::Once))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtStreamQuery(stream: Handle, status: Out<c_int>) -> c_int {
    const COMPLETE: c_int = 0;
    const NOT_READY: c_int = 1;
    acl_call("aclrtStreamQuery", || {
        status.set("status", if get(stream)?.is_idle() { COMPLETE } else { NOT_READY })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtSetStreamFailureMode(stream: Handle, mode: u64) -> c_int {
    acl_call("aclrtSetStreamFailureMode", || {
        require!(mode <= 1, "mode is {mode}; pass ACL_CONTINUE_ON_FAILURE or ACL_STOP_ON_FAILURE");
        get(stream)?.stop_on_failure(mode == 1);
        Ok(())
    })
}
