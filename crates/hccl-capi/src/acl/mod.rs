//! The runtime subset.

mod callback;
mod capture;
pub mod context;
mod copy;
pub mod device;
mod elements;
mod event;
pub mod memory;
mod peer_access;
mod profiling;
pub mod retired;
pub mod stream;
pub mod virtual_memory;

use std::time::Duration;

use crate::failure::{Result, require};

/// A `timeout` argument, which is in milliseconds, or -1 for none.
fn time_limit(timeout: i32) -> Result<Duration> {
    require!(timeout >= -1, "timeout is {timeout}; give milliseconds, or -1 for no limit");
    Ok(u64::try_from(timeout).map_or(Duration::MAX, Duration::from_millis))
}
