//! Going on after a failure: the functions that HCCL does not have.

use std::ffi::c_int;

use super::communicator::COMMUNICATORS;
use super::config::Options;
use super::identity::{Identity, Seat};
use super::init::Newcomer;
use crate::failure::{hccl_call, require};
use crate::handles::Handle;
use crate::pointers::{In, Out};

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
    hccl_call("HcclRsCommGetLostRanks", || {
        let (ranks, count) = (ranks.target("ranks")?, count.target("count")?);
        let lost = COMMUNICATORS.get(comm)?.lost_ranks();
        for (index, &rank) in lost.iter().enumerate() {
            // SAFETY: the C caller gives `ranks` an entry for each of the ranks.
            unsafe { ranks.element(index) }.set(rank as u32);
        }
        count.set(lost.len() as u32);
        Ok(())
    })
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
        let communicator = parent.shrink(&excluded)?;

        let Identity { seat: Seat { device, origin, .. }, name } = &*parent.identity;
        let origin = origin.derive(&[communicator.size()]);
        let seat = Seat { device: *device, origin, rank: communicator.rank() };
        let options = Options::inherited(parent.window_gibibytes);
        Newcomer::new(seat, options, (name, "_shrunk"), shrunk)?.admit(communicator)
    })
}
