//! Start-up and devices. On a CPU, a device is a numbered slot whose memory is the host's.

use std::ffi::{c_char, c_int};

use crate::failure::{Code, Failure, acl_call, out};

const DEVICES: u32 = 16;

#[unsafe(no_mangle)]
pub extern "C" fn aclInit(_config_path: *const c_char) -> c_int {
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn aclFinalize() -> c_int {
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtGetDeviceCount(count: *mut u32) -> c_int {
    acl_call("aclrtGetDeviceCount", || {
        // SAFETY: the header's contract.
        unsafe { out("count", count) }?.write(DEVICES);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtSetDevice(device: i32) -> c_int {
    acl_call("aclrtSetDevice", || match u32::try_from(device) {
        Ok(..DEVICES) => Ok(()),
        _ => Err(Failure::new(Code::DEVICE, format!("deviceId is {device}; there are {DEVICES}"))),
    })
}
