//! The runtime subset.

mod device;
mod memory;
pub mod stream;
