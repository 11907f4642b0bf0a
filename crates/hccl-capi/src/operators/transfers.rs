//! Copies, reductions, and one-sided writes and reads.
//!
//! The header's contract keeps the memory of each valid until its task has run.

use std::ffi::{c_int, c_void};

use hccl::primitives::Span;
use hccl::{DataType, Reduction};

use super::channels::CHANNELS;
use super::threads::THREADS;
use crate::comm::types::{data_type, reduction};
use crate::failure::{Result, hccl_call};
use crate::handles::Handle;

/// An end of a transfer. Only a C caller can make one.
#[repr(transparent)]
pub struct Address(*const c_void);

impl Address {
    fn span(self, count: u64, data_type: DataType) -> Span<'static> {
        // SAFETY: only a C caller makes an `Address`, and it keeps `count` elements there until the
        // transfer has run.
        unsafe { Span::raw(self.0.cast(), count as usize, data_type) }
    }

    fn bytes(self, len: u64) -> Span<'static> {
        self.span(len, DataType::U8)
    }
}

fn reducing(
    (from, into): (Address, Address),
    (count, element, op): (u64, c_int, c_int),
) -> Result<(Span<'static>, Span<'static>, Reduction)> {
    let element = data_type("dataType", element)?;
    Ok((from.span(count, element), into.span(count, element), reduction(op)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcommLocalCopyOnThread(
    thread: Handle,
    into: Address,
    from: Address,
    len: u64,
) -> c_int {
    hccl_call("HcommLocalCopyOnThread", || {
        let thread = THREADS.get(thread)?;
        Ok(thread.copy(from.bytes(len), into.bytes(len))?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcommLocalReduceOnThread(
    thread: Handle,
    into: Address,
    from: Address,
    count: u64,
    element: c_int,
    op: c_int,
) -> c_int {
    hccl_call("HcommLocalReduceOnThread", || {
        let thread = THREADS.get(thread)?;
        let (from, into, op) = reducing((from, into), (count, element, op))?;
        Ok(thread.reduce(from, into, op)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcommWriteOnThread(
    thread: Handle,
    channel: Handle,
    into: Address,
    from: Address,
    len: u64,
) -> c_int {
    hccl_call("HcommWriteOnThread", || {
        let (thread, channel) = (THREADS.get(thread)?, CHANNELS.get(channel)?);
        Ok(thread.write(&channel, from.bytes(len), into.bytes(len))?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcommWriteReduceOnThread(
    thread: Handle,
    channel: Handle,
    into: Address,
    from: Address,
    count: u64,
    element: c_int,
    op: c_int,
) -> c_int {
    hccl_call("HcommWriteReduceOnThread", || {
        let (thread, channel) = (THREADS.get(thread)?, CHANNELS.get(channel)?);
        let (from, into, op) = reducing((from, into), (count, element, op))?;
        Ok(thread.write_reduce(&channel, from, into, op)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcommWriteReduceWithNotifyOnThread(
    thread: Handle,
    channel: Handle,
    into: Address,
    from: Address,
    count: u64,
    element: c_int,
    op: c_int,
    index: u32,
) -> c_int {
    hccl_call("HcommWriteReduceWithNotifyOnThread", || {
        let (thread, channel) = (THREADS.get(thread)?, CHANNELS.get(channel)?);
        let (from, into, op) = reducing((from, into), (count, element, op))?;
        let index = channel.index("remoteNotifyIdx", index)?;
        thread.write_reduce(&channel, from, into, op)?;
        Ok(thread.notify_peer(&channel, index)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcommReadOnThread(
    thread: Handle,
    channel: Handle,
    into: Address,
    from: Address,
    len: u64,
) -> c_int {
    hccl_call("HcommReadOnThread", || {
        let (thread, channel) = (THREADS.get(thread)?, CHANNELS.get(channel)?);
        Ok(thread.read(&channel, from.bytes(len), into.bytes(len))?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcommReadReduceOnThread(
    thread: Handle,
    channel: Handle,
    into: Address,
    from: Address,
    count: u64,
    element: c_int,
    op: c_int,
) -> c_int {
    hccl_call("HcommReadReduceOnThread", || {
        let (thread, channel) = (THREADS.get(thread)?, CHANNELS.get(channel)?);
        let (from, into, op) = reducing((from, into), (count, element, op))?;
        Ok(thread.read_reduce(&channel, from, into, op)?)
    })
}
