//! Dropping the work of communicators and devices, and going on with the same handles.

use std::ffi::c_int;

use hccl::internal::{is_suspended, resume, suspend};

use super::communicator::{COMMUNICATORS, named};
use crate::acl::{device, stream};
use crate::failure::{acl_call, hccl_call};
use crate::handles::Handle;
use crate::pointers::{In, Out};

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommSuspend(comm: Handle) -> c_int {
    hccl_call("HcclCommSuspend", || Ok(suspend(&COMMUNICATORS.get(comm)?.communicator)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommResume(comm: Handle) -> c_int {
    hccl_call("HcclCommResume", || {
        on_gpus!(crate::gpu::refuse("resuming", "shrink the communicator, or make a new one"));
        let member = COMMUNICATORS.get(comm)?;
        resume(&member)?;
        stream::excuse_all(member.identity.seat.device);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommGetStatus(name: In<u8>, status: Out<c_int>) -> c_int {
    const READY: c_int = 0;
    const SUSPENDING: c_int = 1;
    const INVALID: c_int = 254;
    hccl_call("HcclCommGetStatus", || {
        let status = status.target("status")?;
        status.set(INVALID);
        let member = COMMUNICATORS.get(named("commId", &name)?)?;
        if member.check().is_ok() {
            status.set(READY);
        } else if is_suspended(&member) {
            status.set(SUSPENDING);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtDeviceTaskAbort(device: i32, _timeout: u32) -> c_int {
    acl_call("aclrtDeviceTaskAbort", || {
        let device = device::checked("deviceId", device)?;
        let mut own = COMMUNICATORS.iter().filter(|(_, it)| it.identity.seat.device == device);
        Ok(stream::abort_all(device, || own.try_for_each(|(_, member)| suspend(&member)))?)
    })
}
