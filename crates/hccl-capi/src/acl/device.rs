//! Start-up and devices. On a CPU, a device is a numbered slot whose memory is the host's.

use std::ffi::{c_char, c_int};
use std::sync::atomic::{AtomicBool, Ordering};

use hcomm::sys::fork::PerProcess;

use super::stream::STREAMS;
use super::{context, retired};
use crate::failure::{Code, Failure, Result, acl_call, invalid, not_in_enum, unsupported};
use crate::pointers::Out;

/// A device's number among the visible ones.
pub type Device = u32;

const DEFAULT_COUNT: u32 = 16;
const MAX_COUNT: u32 = 65_536;
const KINDS: &str = match cfg!(feature = "cuda") {
    true => "\"cpu\", and on \"cuda\" if that is set before the first call",
    false => "CPUs, since it was built without the `cuda` feature",
};

static IS_INITIALIZED: PerProcess<AtomicBool> = PerProcess::new(AtomicBool::default);

/// The variable's value, unless it is unset or empty.
pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().into_owned();
    (!value.trim().is_empty()).then_some(value)
}

/// Keeps a program that asks for a GPU from running on the CPU unawares.
fn check_kind() -> Result {
    on_gpus!(crate::gpu::count().map(drop));
    match variable("HCCL_DEVICE") {
        Some(kind) if kind.trim() != "cpu" => Err(unsupported(format!(
            "HCCL_DEVICE is {kind:?}, but this library runs only on {KINDS}; unset it"
        ))),
        _ => Ok(()),
    }
}

fn default_count() -> Result<u32> {
    on_gpus!(crate::gpu::count());
    Ok(DEFAULT_COUNT)
}

/// The physical id of each visible device.
pub fn visible() -> Result<Vec<u32>> {
    check_kind()?;
    let count = variable("HCCL_DEVICE_COUNT").map_or_else(default_count, |text| {
        let count = text.trim().parse().ok().filter(|count| (1..=MAX_COUNT).contains(count));
        count.ok_or_else(|| {
            invalid(format!(
                "HCCL_DEVICE_COUNT is {text:?}; set it to a whole number from 1 to {MAX_COUNT}"
            ))
        })
    })?;
    let Some(list) = variable("ASCEND_RT_VISIBLE_DEVICES") else { return Ok((0..count).collect()) };
    let readable = list.split(|c: char| c != ',' && !c.is_ascii_digit()).next().unwrap_or_default();
    let mut ids = Vec::new();
    for id in readable.split(',').map_while(|id| id.parse::<u32>().ok()) {
        if id >= count || ids.last().is_some_and(|&last| id <= last) {
            break;
        }
        ids.push(id);
    }
    if ids.is_empty() {
        let message = format!(
            "ASCEND_RT_VISIBLE_DEVICES is {list:?}, which leaves no device; \
             set it to ascending ids below {count}, joined by commas"
        );
        return Err(Failure::new(Code::DEVICE, message));
    }
    Ok(ids)
}

/// The device that the argument `name` gives.
pub fn checked(name: &str, id: i32) -> Result<Device> {
    let count = visible()?.len();
    Device::try_from(id).ok().filter(|&device| (device as usize) < count).ok_or_else(|| {
        let message = format!(
            "{name} is {id}, but the devices are 0 to {}; choose one, or raise HCCL_DEVICE_COUNT",
            count - 1
        );
        Failure::new(Code::DEVICE, message)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclInit(_config_path: *const c_char) -> c_int {
    acl_call("aclInit", || {
        check_kind()?;
        match IS_INITIALIZED.swap(true, Ordering::Relaxed) {
            true => Err(Failure::new(Code::REINITIALIZED, "it has run already; call it only once")),
            false => Ok(()),
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclFinalize() -> c_int {
    acl_call("aclFinalize", || {
        IS_INITIALIZED.store(false, Ordering::Relaxed);
        retired::sweep();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtGetSocName() -> *const c_char {
    on_gpus!(crate::gpu::name().as_ptr());
    c"HostCPU".as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtGetVersion(major: Out<i32>, minor: Out<i32>, patch: Out<i32>) -> c_int {
    acl_call("aclrtGetVersion", || {
        major.set("majorVersion", 1)?;
        minor.set("minorVersion", 0)?;
        patch.set("patchVersion", 0)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtGetDeviceCount(count: Out<u32>) -> c_int {
    acl_call("aclrtGetDeviceCount", || count.set("count", visible()?.len() as u32))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtSetDevice(device: i32) -> c_int {
    acl_call("aclrtSetDevice", || context::enter_default(checked("deviceId", device)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn rtSetDevice(device: i32) -> c_int {
    acl_call("rtSetDevice", || context::enter_default(checked("deviceId", device)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtResetDevice(device: i32) -> c_int {
    acl_call("aclrtResetDevice", || context::leave_default(checked("deviceId", device)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtGetDevice(device: Out<Device>) -> c_int {
    acl_call("aclrtGetDevice", || device.set("deviceId", context::device()?))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtSetDeviceSatMode(mode: c_int) -> c_int {
    const SATURATION: c_int = 0;
    const INF_NAN: c_int = 1;
    acl_call("aclrtSetDeviceSatMode", || match mode {
        INF_NAN => Ok(()),
        SATURATION => {
            Err(unsupported("floats overflow to infinity here; use ACL_RT_OVERFLOW_MODE_INFNAN"))
        }
        _ => Err(not_in_enum("mode", mode, "aclrtFloatOverflowMode that can be set")),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtSynchronizeDevice() -> c_int {
    acl_call("aclrtSynchronizeDevice", || {
        let device = context::device()?;
        let streams = || STREAMS.iter().filter(|(_, stream)| stream.device == device);
        // They may need one another, and asking sets each going in the background.
        streams().for_each(|(_, stream)| _ = stream.is_idle());
        let outcomes: Vec<_> = streams().map(|(_, stream)| stream.synchronize()).collect();
        retired::sweep();
        Ok(outcomes.into_iter().collect::<hccl::Result<()>>()?)
    })
}
