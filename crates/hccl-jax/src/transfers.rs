//! Sends and receives.
//!
//! JAX posts those of one `ppermute` and then waits for each, all on one thread. So posting only
//! takes a note, and the first wait runs them as one batch, with no stream and no other thread.

use std::cell::RefCell;
use std::ffi::c_int;

use hccl::{Operands, Transfer};

use crate::communicators;
use crate::constants::Handle;
use crate::error::{Error, Result};

thread_local! {
    static POSTED: RefCell<Vec<(Handle, Transfer<'static>)>> = const { RefCell::new(Vec::new()) };
}

pub fn send(data: Operands<'static>, peer: c_int, tag: c_int) -> Result<Transfer<'static>> {
    Ok(Transfer::send(data, rank(peer)?).lane(lane(tag)?))
}

pub fn receive(data: Operands<'static>, peer: c_int, tag: c_int) -> Result<Transfer<'static>> {
    Ok(Transfer::recv(data, rank(peer)?).lane(lane(tag)?))
}

fn rank(peer: c_int) -> Result<usize> {
    peer.try_into().map_err(|_| Error::Unsupported("MPI_ANY_SOURCE or MPI_PROC_NULL"))
}

fn lane(tag: c_int) -> Result<u64> {
    tag.try_into().map_err(|_| Error::Unsupported("MPI_ANY_TAG"))
}

/// After an error JAX waits for none of the earlier ones and frees their memory, so they are dropped.
pub fn post(communicator: Handle, transfer: Result<Transfer<'static>>) -> Result<()> {
    POSTED.with_borrow_mut(|posted| {
        let transfer = transfer.inspect_err(|_| posted.clear())?;
        posted.push((communicator, transfer));
        Ok(())
    })
}

/// Runs all that this thread has posted on the `communicator`.
pub fn finish(communicator: Handle) -> Result<()> {
    POSTED.with_borrow_mut(|posted| {
        let due = Vec::from_iter(posted.extract_if(.., |it| it.0 == communicator).map(|it| it.1));
        Ok(communicators::find(communicator)?.batch_send_recv(due)?)
    })
}
