//! Ranks that join a running job. HCCL has none of these functions.

use std::ffi::c_int;

use hccl::{Communicator, Config, RootInfo};
use hcomm::sys::machine;
use hcomm::wire::hash_of;

use super::communicator::COMMUNICATORS;
use super::config::Options;
use super::identity::{Origin, Seat};
use super::init::{Newcomer, RootBytes};
use super::recovery::{succeed, write_ranks};
use crate::acl::context;
use crate::failure::{Result, hccl_call};
use crate::handles::Handle;
use crate::pointers::{In, Out};

/// `HCCL_RS_ANY_RANK`.
const ANY_RANK: u32 = u32::MAX;

fn join(
    config: In<u8>,
    comm: Out<Handle>,
    join: impl FnOnce(&Config) -> hccl::Result<Communicator>,
) -> Result {
    let (comm, options) = (comm.target("comm")?, Options::of_process());
    let options = if config.is_null() { options } else { options.with(&config)? };
    // Its rank is not known yet, so it shares its name with no other.
    let origin = Origin::Other(hash_of(&(std::process::id(), machine::now())));
    let seat = Seat { device: context::device()?, origin, rank: 0 };
    let newcomer = Newcomer::new(seat, options, (b"hccl_elastic", ""), comm)?;
    let communicator = join(&newcomer.config())?;
    newcomer.admit(communicator)
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclRsCommJoin(config: In<u8>, comm: Out<Handle>) -> c_int {
    hccl_call("HcclRsCommJoin", || join(config, comm, Communicator::join))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclRsCommJoinInvited(
    invitation: In<RootBytes>,
    rank: u32,
    config: In<u8>,
    comm: Out<Handle>,
) -> c_int {
    hccl_call("HcclRsCommJoinInvited", || {
        let invitation = RootInfo::from_bytes(invitation.get("invitation")?)?;
        let number = (rank != ANY_RANK).then_some(rank as usize);
        join(config, comm, |config| Communicator::join_invited(&invitation, number, config))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclRsCommInvite(comm: Handle, invitation: Out<RootBytes>) -> c_int {
    hccl_call("HcclRsCommInvite", || {
        invitation.set_with("invitation", || Ok(COMMUNICATORS.get(comm)?.invite()?.to_bytes()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclRsCommGetWaiting(comm: Handle, count: Out<u32>) -> c_int {
    hccl_call("HcclRsCommGetWaiting", || {
        count.set_with("count", || Ok(COMMUNICATORS.get(comm)?.waiting() as u32))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclRsCommGrow(comm: Handle, grown: Out<Handle>) -> c_int {
    hccl_call("HcclRsCommGrow", || {
        let (parent, grown) = (COMMUNICATORS.get(comm)?, grown.target("newComm")?);
        match parent.grow()? {
            Some(communicator) => succeed(&parent, communicator, "_grown", grown),
            None => {
                grown.set(Handle::NULL);
                Ok(())
            }
        }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclRsCommGetNewcomers(
    comm: Handle,
    ranks: Out<u32>,
    count: Out<u32>,
) -> c_int {
    // SAFETY: the C caller gives `ranks` an entry for each of the ranks.
    hccl_call("HcclRsCommGetNewcomers", || unsafe {
        write_ranks(comm, Communicator::newcomers, ranks, count)
    })
}
