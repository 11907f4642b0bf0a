//! Driving calls on a GPU until all their work is on its stream, and watching it there.

mod stream;
mod watchdog;

pub(crate) use stream::{GpuStream, refuse_group};
pub(crate) use watchdog::GpuComm;
