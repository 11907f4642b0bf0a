//! Events.

use std::ffi::c_int;
use std::sync::Arc;

use hccl::{ErrorKind, Event};

use super::stream;
use crate::failure::{Code, Failure, Printed, Result, acl_call, require};
use crate::handles::{Handle, Handles};
use crate::pointers::Out;

struct DeviceEvent {
    event: Event,
    is_latch: bool,
    /// Recorded right behind the latest wait for the event.
    passed: Event,
}

static EVENTS: Handles<Arc<DeviceEvent>> = Handles::new("event", 0x45);

/// Shared, so that a thread that waits for an event does not hold up its destruction.
fn get(event: Handle) -> Result<Arc<DeviceEvent>> {
    EVENTS.get(event).map(|event| Arc::clone(&event))
}

fn create(function: &str, event: Out<Handle>, is_latch: bool) -> c_int {
    acl_call(function, || {
        event.set_with("event", || {
            let event = if is_latch { hccl::internal::latch() } else { Event::new() };
            EVENTS.insert(Arc::new(DeviceEvent { event, is_latch, passed: Event::new() }))
        })
    })
}

impl DeviceEvent {
    /// Whether its latest record is still queued. Asking moves that stream along.
    fn is_pending(&self) -> bool {
        !self.event.is_complete()
            && self.event.since(&self.event).is_err_and(|error| error.kind() == ErrorKind::Busy)
    }

    fn synchronize(&self) -> Result {
        self.event.synchronize()?;
        if hccl::internal::was_dropped(&self.event) {
            let message = "the event's stream dropped its record; record it again";
            return Err(Failure::new(Code::SUSPENDED, message).printed(Printed::Once));
        }
        Ok(())
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtCreateEvent(event: Out<Handle>) -> c_int {
    create("aclrtCreateEvent", event, true)
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtCreateEventWithFlag(event: Out<Handle>, _flag: u32) -> c_int {
    create("aclrtCreateEventWithFlag", event, true)
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtCreateEventExWithFlag(event: Out<Handle>, _flag: u32) -> c_int {
    create("aclrtCreateEventExWithFlag", event, false)
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtDestroyEvent(event: Handle) -> c_int {
    acl_call("aclrtDestroyEvent", || EVENTS.remove(event).map(drop))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtRecordEvent(event: Handle, stream: Handle) -> c_int {
    acl_call("aclrtRecordEvent", || Ok(stream::get(stream)?.record(&EVENTS.get(event)?.event)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtResetEvent(event: Handle, stream: Handle) -> c_int {
    acl_call("aclrtResetEvent", || {
        let (_stream, event) = (stream::get(stream)?, get(event)?);
        require!(
            event.is_latch,
            "an event from aclrtCreateEventExWithFlag has no reset; just record it again"
        );
        hccl::internal::reset(&event.event);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtStreamWaitEvent(stream: Handle, event: Handle) -> c_int {
    acl_call("aclrtStreamWaitEvent", || {
        let (stream, event) = (stream::get(stream)?, get(event)?);
        stream.wait(&event.event)?;
        Ok(stream.record(&event.passed)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtSynchronizeEvent(event: Handle) -> c_int {
    acl_call("aclrtSynchronizeEvent", || get(event)?.synchronize())
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtQueryEventStatus(event: Handle, status: Out<c_int>) -> c_int {
    const NOT_READY: c_int = 0;
    const COMPLETE: c_int = 1;
    acl_call("aclrtQueryEventStatus", || {
        status.set("status", if get(event)?.event.is_complete() { COMPLETE } else { NOT_READY })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtQueryEventWaitStatus(event: Handle, status: Out<c_int>) -> c_int {
    const COMPLETE: c_int = 0;
    const NOT_READY: c_int = 1;
    acl_call("aclrtQueryEventWaitStatus", || {
        let event = get(event)?;
        let is_complete = !event.is_pending() && event.passed.is_complete();
        status.set("status", if is_complete { COMPLETE } else { NOT_READY })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtEventElapsedTime(
    milliseconds: Out<f32>,
    start: Handle,
    end: Handle,
) -> c_int {
    acl_call("aclrtEventElapsedTime", || {
        let (start, end) = (get(start)?, get(end)?);
        if start.is_pending() || end.is_pending() {
            let message = "an event has not been reached yet; synchronize it first";
            return Err(Failure::new(Code::EVENT_PENDING, message).printed(Printed::Once));
        }
        // One of the two is zero, so the result is negative if the end came first.
        let (forward, back) = (end.event.since(&start.event)?, start.event.since(&end.event)?);
        milliseconds.set("ms", ((forward.as_secs_f64() - back.as_secs_f64()) * 1e3) as f32)
    })
}
