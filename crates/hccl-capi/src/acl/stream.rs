//! Streams.
//!
//! A thread that waits for a stream holds its handle. So a stream is drained or cancelled before
//! its handle is removed, and a removal never keeps other callers out for long.

use std::ffi::c_int;
use std::ops::Deref;
use std::sync::OnceLock;

use hccl::Stream;
use hccl::internal::StreamExt;

use super::device::Device;
use super::{callback, capture, context, retired, time_limit};
use crate::failure::{self, Code, Failure, Printed, Result, acl_call, require};
use crate::handles::{Handle, Handles, Held};
use crate::pointers::Out;

pub struct DeviceStream {
    stream: Stream,
    pub device: Device,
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

    pub(super) fn cancel_all(&self) {
        // The one beside it first, whose callbacks would start as their waits end.
        self.aside.get().inspect(|aside| aside.cancel());
        self.stream.cancel();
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

pub(super) fn create(device: Device) -> Result<Handle> {
    failure::forget_what_was_said();
    STREAMS.insert(DeviceStream { stream: Stream::new(), device, aside: OnceLock::new() })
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
    drop(stream);
    drop(STREAMS.remove(handle)?);
    retired::sweep();
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtCreateStream(stream: Out<Handle>) -> c_int {
    acl_call("aclrtCreateStream", || stream.set_with("stream", || create(context::device()?)))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtCreateStreamWithConfig(
    stream: Out<Handle>,
    _priority: u32,
    _flag: u32,
) -> c_int {
    acl_call("aclrtCreateStreamWithConfig", || {
        stream.set_with("stream", || create(context::device()?))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtDestroyStream(stream: Handle) -> c_int {
    acl_call("aclrtDestroyStream", || destroy(stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtDestroyStreamForce(stream: Handle) -> c_int {
    acl_call("aclrtDestroyStreamForce", || {
        STREAMS.get(stream)?.cancel_all();
        destroy(stream)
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
