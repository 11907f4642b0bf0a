//! The profiling calls, which switch the timeline of [`hccl::trace`] on and off.

use std::collections::BTreeSet;
use std::ffi::{OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Mutex;

use hccl::trace;
use hcomm::sys::fork::PerProcess;

use super::{device, stream};
use crate::failure::{Code, Failure, Result, acl_call, guarded, not_in_enum, require};
use crate::handles::{Handle, Handles};
use crate::lock;
use crate::pointers::In;

struct Profiler {
    folder: PathBuf,
    /// The configs that have been started. The timeline runs while there is one.
    started: BTreeSet<Handle>,
}

static PROFILER: PerProcess<Mutex<Option<Profiler>>> = PerProcess::new(Mutex::default);
static CONFIGS: Handles<()> = Handles::new("profiler config", 0x46);
static STEPS: Handles<()> = Handles::new("step info", 0x54);

fn uninitialized() -> Failure {
    Failure::new(Code::UNINITIALIZED, "the profiler is not set up; call aclprofInit first")
}

impl Profiler {
    /// Tells whether `config` had been started.
    fn stop(&mut self, config: Handle) -> Result<bool> {
        let was_started = self.started.remove(&config);
        if was_started && self.started.is_empty() {
            trace::stop()?;
        }
        Ok(was_started)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclprofInit(path: In<u8>, length: usize) -> c_int {
    const PATH_MAX: usize = libc::PATH_MAX as usize;
    acl_call("aclprofInit", || {
        require!(length < PATH_MAX, "length is {length}; a path has fewer than {PATH_MAX} bytes");
        // SAFETY: the C caller gives the path `length` bytes.
        let path = unsafe { path.array("profilerResultPath", length) }?;
        // Some callers count the terminator.
        let path = path.split(|&byte| byte == 0).next().unwrap_or_default();
        require!(!path.is_empty(), "the path is empty; name a folder");
        let mut profiler = lock(&PROFILER);
        if profiler.is_some() {
            let message = "the profiler is set up already; call aclprofFinalize first";
            return Err(Failure::new(Code::REINITIALIZED, message));
        }
        let folder = OsStr::from_bytes(path).into();
        *profiler = Some(Profiler { folder, started: BTreeSet::new() });
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclprofFinalize() -> c_int {
    acl_call("aclprofFinalize", || {
        let profiler = lock(&PROFILER).take().ok_or_else(uninitialized)?;
        if profiler.started.is_empty() { Ok(()) } else { Ok(trace::stop()?) }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclprofCreateConfig(
    devices: In<i32>,
    device_count: u32,
    _metrics: c_int,
    _events: *const c_void,
    _data_types: u64,
) -> Handle {
    let config = guarded("aclprofCreateConfig", || {
        // SAFETY: the C caller gives the list `deviceNums` entries.
        for &id in unsafe { devices.array("deviceIdList", device_count as usize) }? {
            device::checked("an entry of deviceIdList", id)?;
        }
        CONFIGS.insert(())
    });
    config.unwrap_or(Handle::NULL)
}

#[unsafe(no_mangle)]
pub extern "C" fn aclprofDestroyConfig(config: Handle) -> c_int {
    acl_call("aclprofDestroyConfig", || {
        CONFIGS.remove(config)?;
        lock(&PROFILER).as_mut().map_or(Ok(()), |profiler| profiler.stop(config).map(drop))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclprofStart(config: Handle) -> c_int {
    acl_call("aclprofStart", || {
        let (_alive, mut profiler) = (CONFIGS.get(config)?, lock(&PROFILER));
        let Profiler { folder, started } = profiler.as_mut().ok_or_else(uninitialized)?;
        if started.is_empty() {
            trace::start(folder)?;
        }
        require!(started.insert(config), "this config is started already; stop it first");
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclprofStop(config: Handle) -> c_int {
    acl_call("aclprofStop", || {
        let (_alive, mut profiler) = (CONFIGS.get(config)?, lock(&PROFILER));
        let was_started = profiler.as_mut().ok_or_else(uninitialized)?.stop(config)?;
        require!(was_started, "this config is not started; call aclprofStart first");
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclprofCreateStepInfo() -> Handle {
    guarded("aclprofCreateStepInfo", || STEPS.insert(())).unwrap_or(Handle::NULL)
}

#[unsafe(no_mangle)]
pub extern "C" fn aclprofDestroyStepInfo(step: Handle) {
    acl_call("aclprofDestroyStepInfo", || STEPS.remove(step));
}

#[unsafe(no_mangle)]
pub extern "C" fn aclprofGetStepTimestamp(step: Handle, tag: c_int, stream: Handle) -> c_int {
    acl_call("aclprofGetStepTimestamp", || {
        let (_alive, stream) = (STEPS.get(step)?, stream::get(stream)?);
        let name = match tag {
            0 => "step starts",
            1 => "step ends",
            _ => return Err(not_in_enum("tag", tag, "aclprofStepTag")),
        };
        Ok(stream.call(move || trace::mark(name))?)
    })
}
