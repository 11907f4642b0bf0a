//! The collectives whose blocks are all alike.

use std::ffi::{c_int, c_void};

use hccl::{Communicator, DataType, Operands};

use super::communicator::COMMUNICATORS;
use super::types::{data_type, reduction};
use crate::acl::stream;
use crate::failure::{Result, hccl_call, require};
use crate::handles::Handle;

/// Queues one call on the caller's buffers.
///
/// # Safety
/// The buffers are as the header says for `function`, until the stream has passed the call.
#[inline(always)]
pub(super) unsafe fn queue(
    function: &str,
    (input, output, count, element): (*const c_void, *mut c_void, u64, c_int),
    (comm, stream): (Handle, Handle),
    call: impl FnOnce(&Communicator, Operands<'_>) -> Result,
) -> c_int {
    hccl_call(function, || {
        let (comm, stream) = (COMMUNICATORS.get(comm)?, stream::get(stream)?);
        let (count, element) = (count as usize, data_type("dataType", element)?);
        // SAFETY: the caller keeps the buffers valid, and as long as this call needs them, until
        // the stream has passed it.
        call(&comm, unsafe {
            Operands::raw(input.cast(), output.cast(), count, element, Some(&stream))
        })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclAllReduce(
    input: *const c_void,
    output: *mut c_void,
    count: u64,
    element: c_int,
    op: c_int,
    comm: Handle,
    stream: Handle,
) -> c_int {
    // SAFETY: the C caller keeps the buffers valid for these counts while the call is queued.
    unsafe {
        queue("HcclAllReduce", (input, output, count, element), (comm, stream), |comm, data| {
            Ok(comm.all_reduce(data, reduction(op)?)?)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclBroadcast(
    buffer: *mut c_void,
    count: u64,
    element: c_int,
    root: u32,
    comm: Handle,
    stream: Handle,
) -> c_int {
    // SAFETY: the C caller keeps the buffers valid for these counts while the call is queued.
    unsafe {
        queue("HcclBroadcast", (buffer, buffer, count, element), (comm, stream), |comm, data| {
            Ok(comm.broadcast(data, root as usize)?)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclAllGather(
    input: *const c_void,
    output: *mut c_void,
    count: u64,
    element: c_int,
    comm: Handle,
    stream: Handle,
) -> c_int {
    // SAFETY: the C caller keeps the buffers valid for these counts while the call is queued.
    unsafe {
        queue("HcclAllGather", (input, output, count, element), (comm, stream), |comm, data| {
            Ok(comm.all_gather(data)?)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclReduceScatter(
    input: *const c_void,
    output: *mut c_void,
    count: u64,
    element: c_int,
    op: c_int,
    comm: Handle,
    stream: Handle,
) -> c_int {
    // SAFETY: the C caller keeps the buffers valid for these counts while the call is queued.
    unsafe {
        queue("HcclReduceScatter", (input, output, count, element), (comm, stream), |comm, data| {
            Ok(comm.reduce_scatter(data, reduction(op)?)?)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclReduce(
    input: *const c_void,
    output: *mut c_void,
    count: u64,
    element: c_int,
    op: c_int,
    root: u32,
    comm: Handle,
    stream: Handle,
) -> c_int {
    // SAFETY: the C caller keeps the buffers valid for these counts while the call is queued.
    unsafe {
        queue("HcclReduce", (input, output, count, element), (comm, stream), |comm, data| {
            Ok(comm.reduce(data, reduction(op)?, root as usize)?)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclScatter(
    input: *const c_void,
    output: *mut c_void,
    count: u64,
    element: c_int,
    root: u32,
    comm: Handle,
    stream: Handle,
) -> c_int {
    // SAFETY: the C caller keeps the buffers valid for these counts while the call is queued.
    unsafe {
        queue("HcclScatter", (input, output, count, element), (comm, stream), |comm, data| {
            Ok(comm.scatter(data, root as usize)?)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclAlltoAll(
    input: *const c_void,
    count: u64,
    element: c_int,
    output: *mut c_void,
    recv_count: u64,
    recv_element: c_int,
    comm: Handle,
    stream: Handle,
) -> c_int {
    hccl_call("HcclAlltoAll", || {
        let (comm, stream) = (COMMUNICATORS.get(comm)?, stream::get(stream)?);
        let (count, element) = match (count, element) == (recv_count, recv_element) {
            true => (count as usize, data_type("sendType", element)?),
            false => (block_bytes((count, element), (recv_count, recv_element))?, DataType::U8),
        };
        // SAFETY: the C caller keeps the buffers valid for these counts while the call is queued.
        let data =
            unsafe { Operands::raw(input.cast(), output.cast(), count, element, Some(&stream)) };
        Ok(comm.all_to_all(data)?)
    })
}

/// The size of an all-to-all's block, given the count and the type of each side.
#[cold]
fn block_bytes(sent: (u64, c_int), received: (u64, c_int)) -> Result<usize> {
    let bytes = |name, (count, element): (u64, c_int)| {
        data_type(name, element).map(|element| (count as usize).saturating_mul(element.size()))
    };
    let (sent, received) = (bytes("sendType", sent)?, bytes("recvType", received)?);
    require!(
        sent == received,
        "sendCount and sendType make {sent} bytes, but recvCount and recvType {received}; \
         make them equal"
    );
    Ok(sent)
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclBarrier(comm: Handle, stream: Handle) -> c_int {
    hccl_call("HcclBarrier", || {
        let (comm, stream) = (COMMUNICATORS.get(comm)?, stream::get(stream)?);
        Ok(comm.barrier_on(&stream)?)
    })
}
