//! The process's determinism level, for communicators whose config sets none.

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::failure::{Result, hccl_call, invalid, not_in_enum};
use crate::pointers::Out;

pub const VARIABLE: &str = "HCCL_DETERMINISTIC";

/// The variable's value for each level.
const LEVELS: [&str; 3] = ["false", "true", "strict"];

/// An index into the levels. A forked child keeps it, and could find a lock held.
static CHOSEN: AtomicUsize = AtomicUsize::new(usize::MAX);

/// The variable's value that `HcclSetConfig` has chosen.
pub fn chosen() -> Option<&'static str> {
    LEVELS.get(CHOSEN.load(Ordering::Relaxed)).copied()
}

/// The variable's value for the level in the argument or field `name`.
pub fn spelling(name: &str, level: i64) -> Result<&'static str> {
    let spelling = usize::try_from(level).ok().and_then(|level| LEVELS.get(level).copied());
    spelling.ok_or_else(|| invalid(format!("{name} is {level}; set it to 0, 1 or 2")))
}

fn check_key(key: c_int) -> Result {
    if key == 0 { Ok(()) } else { Err(not_in_enum("config", key, "HcclConfig")) }
}

/// `HcclConfigValue`
#[repr(C)]
pub struct Value(i32);

#[unsafe(no_mangle)]
pub extern "C" fn HcclSetConfig(key: c_int, value: Value) -> c_int {
    hccl_call("HcclSetConfig", || {
        check_key(key)?;
        spelling("configValue", value.0.into())?;
        CHOSEN.store(value.0 as usize, Ordering::Relaxed);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclGetConfig(key: c_int, value: Out<Value>) -> c_int {
    hccl_call("HcclGetConfig", || {
        check_key(key)?;
        let variable = std::env::var_os(VARIABLE).unwrap_or_default();
        let variable = variable.to_string_lossy();
        let text = chosen().unwrap_or(variable.trim());
        let level = LEVELS.iter().position(|level| level.eq_ignore_ascii_case(text));
        let level = level.or(text.is_empty().then_some(0)).ok_or_else(|| {
            invalid(format!("{VARIABLE} is {text:?}; set it to {}", LEVELS.join(" or ")))
        })?;
        value.set("configValue", Value(level as i32))
    })
}
