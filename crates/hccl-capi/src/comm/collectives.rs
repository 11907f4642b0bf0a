//! The collectives.

use std::ffi::{c_int, c_void};

use hccl::{Communicator, Operands};

use super::communicator::COMMUNICATORS;
use super::types::{data_type, reduction};
use crate::acl::stream::STREAMS;
use crate::failure::{Code, Failure, Result, hccl_call};
use crate::handles::Handle;

/// Queues one call on the caller's buffers.
///
/// # Safety
/// The buffers are as the header says for `function`, until the stream has passed the call.
#[inline(always)]
unsafe fn queue(
    function: &str,
    (input, output, count, element): (*const c_void, *mut c_void, u64, c_int),
    (comm, stream): (Handle, Handle),
    call: impl FnOnce(&Communicator, Operands<'_>) -> Result,
) -> c_int {
    hccl_call(function, || {
        let (comm, stream) = (COMMUNICATORS.get(comm)?, STREAMS.get(stream)?);
        let (count, element) = (count as usize, data_type("dataType", element)?);
        // SAFETY: the caller's.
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
    // SAFETY: the header's contract.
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
    // SAFETY: the header's contract.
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
    // SAFETY: the header's contract.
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
    // SAFETY: the header's contract.
    unsafe {
        queue("HcclReduceScatter", (input, output, count, element), (comm, stream), |comm, data| {
            Ok(comm.reduce_scatter(data, reduction(op)?)?)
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
    // SAFETY: the header's contract.
    unsafe {
        queue("HcclAlltoAll", (input, output, count, element), (comm, stream), |comm, data| {
            if (count, element) != (recv_count, recv_element) {
                let message = "sendCount and sendType must equal recvCount and recvType";
                return Err(Failure::new(Code::ARGUMENT, message));
            }
            Ok(comm.all_to_all(data)?)
        })
    }
}
