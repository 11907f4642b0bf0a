//! Going on after a failure: the functions that HCCL does not have.

use std::ffi::c_int;

use hccl::Communicator;

use super::communicator::{COMMUNICATORS, Member};
use super::config::Options;
use super::identity::{Identity, Seat};
use super::init::Newcomer;
use crate::failure::{Result, hccl_call, require};
use crate::handles::Handle;
use crate::pointers::{In, Out, Target};

#[unsafe(no_mangle)]
pub extern "C" fn HcclRsCommAbort(comm: Handle) -> c_int {
    hccl_call("HcclRsCommAbort", || COMMUNICATORS.get(comm).map(|member| member.abort()))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclRsCommGetLostRanks(
    comm: Handle,
    ranks: Out<u32>,
    count: Out<u32>,
) -> c_int {
    // SAFETY: the C caller gives `ranks` an entry for each of the ranks.
    hccl_call("HcclRsCommGetLostRanks", || unsafe {
        write_ranks(comm, Communicator::lost_ranks, ranks, count)
    })
}

/// # Safety
/// `ranks` has an entry for each that `list` gives.
pub unsafe fn write_ranks(
    comm: Handle,
    list: fn(&Communicator) -> Vec<usize>,
    ranks: Out<u32>,
    count: Out<u32>,
) -> Result {
    let (ranks, count) = (ranks.target("ranks")?, count.target("count")?);
    let listed = list(&COMMUNICATORS.get(comm)?.communicator);
    for (index, &rank) in listed.iter().enumerate() {
        // SAFETY: the caller has made room for it.
        unsafe { ranks.element(index) }.set(rank as u32);
    }
    count.set(listed.len() as u32);
    Ok(())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclRsCommShrink(
    comm: Handle,
    count: u32,
    excluded: In<u32>,
    shrunk: Out<Handle>,
) -> c_int {
    hccl_call("HcclRsCommShrink", || {
        let (parent, shrunk) = (COMMUNICATORS.get(comm)?, shrunk.target("newComm")?);
        let (count, size) = (count as usize, parent.size());
        require!(count <= size, "count is {count}, but the communicator has {size} ranks");
        // SAFETY: the C caller gives `excluded` `count` entries.
        let excluded = unsafe { excluded.array("excluded", count) }?;
        let excluded: Vec<_> = excluded.iter().map(|&rank| rank as usize).collect();
        succeed(&parent, parent.shrink(&excluded)?, "_shrunk", shrunk)
    })
}

/// Gives the caller a handle to what `parent` has become, named after it with this `ending`.
pub fn succeed(
    parent: &Member,
    communicator: Communicator,
    ending: &str,
    handle: Target<Handle>,
) -> Result {
    let Identity { seat: Seat { device, origin, .. }, name } = &*parent.identity;
    let origin = origin.derive(&[communicator.size()]);
    let seat = Seat { device: *device, origin, rank: communicator.rank() };
    let options = Options::inherited(parent.inherited);
    Newcomer::new(seat, options, (name, ending), handle)?.admit(communicator)
}
