//! Driving calls on a GPU until all their work is on its stream, and watching it there.

mod calls;
mod stream;
mod watchdog;

pub(crate) use calls::GpuCalls;
pub(crate) use stream::GpuStream;
pub(crate) use watchdog::GpuComm;
