//! Sends and receives.

use std::ffi::{c_int, c_void};

use hccl::{Operands, Stream, Transfer};
use smallvec::SmallVec;

use super::collectives::queue;
use super::communicator::COMMUNICATORS;
use super::types::data_type;
use crate::acl::stream;
use crate::failure::{Result, hccl_call, not_in_enum};
use crate::handles::Handle;
use crate::pointers::In;

/// `HcclSendRecvItem`
#[repr(C)]
pub struct Item {
    direction: c_int,
    buffer: *mut u8,
    count: u64,
    element: c_int,
    peer: u32,
}

impl Item {
    /// # Safety
    /// The buffer holds `count` elements until `stream` has passed the transfer.
    unsafe fn transfer<'a>(&self, stream: &'a Stream) -> Result<Transfer<'a>> {
        const SEND: c_int = 0;
        const RECV: c_int = 1;
        let Self { direction, buffer, count, element, peer } = *self;
        let element = data_type("an item's dataType", element)?;
        // SAFETY: the caller keeps `count` elements at `buffer` until the stream has passed this.
        let data = unsafe { Operands::raw(buffer, buffer, count as usize, element, Some(stream)) };
        match direction {
            SEND => Ok(Transfer::send(data, peer as usize)),
            RECV => Ok(Transfer::recv(data, peer as usize)),
            _ => Err(not_in_enum("an item's sendRecvType", direction, "HcclSendRecvType")),
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclSend(
    buffer: *mut c_void,
    count: u64,
    element: c_int,
    destination: u32,
    comm: Handle,
    stream: Handle,
) -> c_int {
    // SAFETY: the C caller keeps the buffers valid for these counts while the call is queued.
    unsafe {
        queue("HcclSend", (buffer, buffer, count, element), (comm, stream), |comm, data| {
            Ok(comm.send(data, destination as usize)?)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclRecv(
    buffer: *mut c_void,
    count: u64,
    element: c_int,
    source: u32,
    comm: Handle,
    stream: Handle,
) -> c_int {
    // SAFETY: the C caller keeps the buffers valid for these counts while the call is queued.
    unsafe {
        queue("HcclRecv", (buffer, buffer, count, element), (comm, stream), |comm, data| {
            Ok(comm.recv(data, source as usize)?)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclBatchSendRecv(
    items: In<Item>,
    count: u32,
    comm: Handle,
    stream: Handle,
) -> c_int {
    hccl_call("HcclBatchSendRecv", || {
        let (comm, stream) = (COMMUNICATORS.get(comm)?, stream::get(stream)?);
        let mut transfers = SmallVec::<[_; 16]>::new();
        // SAFETY: the C caller gives `itemNum` items, each with its buffer.
        unsafe {
            for item in items.array("sendRecvInfo", count as usize)? {
                transfers.push(item.transfer(&stream)?);
            }
        }
        Ok(comm.batch_send_recv(transfers)?)
    })
}
