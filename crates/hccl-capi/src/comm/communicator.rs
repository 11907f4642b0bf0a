//! Live communicators: asking about them, and destroying them.

use std::ffi::c_int;
use std::ops::Deref;
use std::sync::Arc;

use hccl::Communicator;

use super::config::Inherited;
use super::identity::{Identity, NAME_BYTES};
use super::window;
use crate::acl::context;
use crate::failure::{Code, Failure, Result, hccl_call, require};
use crate::handles::{Handle, Handles};
use crate::operators::Resources;
use crate::pointers::{In, Out};

/// What an `HcclComm` stands for.
pub struct Member {
    pub resources: Resources,
    pub communicator: Communicator,
    pub identity: Arc<Identity>,
    pub inherited: Inherited,
}

impl Deref for Member {
    type Target = Communicator;

    #[inline(always)]
    fn deref(&self) -> &Communicator {
        &self.communicator
    }
}

pub static COMMUNICATORS: Handles<Member> = Handles::new("communicator", 0x43);

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommDestroy(comm: Handle) -> c_int {
    hccl_call("HcclCommDestroy", || {
        COMMUNICATORS.get(comm)?.close()?;
        drop(COMMUNICATORS.remove(comm)?);
        window::deregister_all(comm);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclGetRankSize(comm: Handle, size: Out<u32>) -> c_int {
    hccl_call("HcclGetRankSize", || size.set("rankSize", COMMUNICATORS.get(comm)?.size() as u32))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclGetRankId(comm: Handle, rank: Out<u32>) -> c_int {
    hccl_call("HcclGetRankId", || rank.set("rank", COMMUNICATORS.get(comm)?.rank() as u32))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclGetCommName(comm: Handle, name: Out<[u8; NAME_BYTES]>) -> c_int {
    hccl_call("HcclGetCommName", || {
        let own = &COMMUNICATORS.get(comm)?.identity.name;
        name.set("commName", std::array::from_fn(|index| own.get(index).copied().unwrap_or(0)))
    })
}

/// The communicator of a name. Where several devices have it, the thread's own is preferred.
pub fn named(argument: &str, name: &In<u8>) -> Result<Handle> {
    let (name, device) = (name.text(argument, NAME_BYTES)?, context::device()?);
    let namesakes = COMMUNICATORS.iter().filter(|(_, member)| member.identity.name == name);
    let nearest =
        namesakes.map(|(handle, member)| (member.identity.seat.device != device, handle)).min();
    nearest.map(|(_, handle)| handle).ok_or_else(|| {
        let name = String::from_utf8_lossy(name);
        Failure::new(Code::NOT_FOUND, format!("no live communicator is called {name:?}"))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommGetHandleWithName(name: In<u8>, comm: Out<Handle>) -> c_int {
    hccl_call("HcclCommGetHandleWithName", || comm.set_with("comm", || named("commName", &name)))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclConfigGetInfo(comm: Handle, key: c_int, len: u32, info: Out<c_int>) -> c_int {
    const OP_EXPANSION_MODE: c_int = 0;
    hccl_call("HcclConfigGetInfo", || {
        let (mode, size) = (COMMUNICATORS.get(comm)?.inherited.expansion_mode, size_of::<c_int>());
        require!(
            key == OP_EXPANSION_MODE,
            "cfgType is {key}; pass HCCL_CONFIG_TYPE_OP_EXPANSION_MODE"
        );
        require!(len as usize == size, "infoLen is {len}; pass the value's size, {size}");
        info.set("info", mode)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclGetCommAsyncError(comm: Handle, result: Out<c_int>) -> c_int {
    const FUNCTION: &str = "HcclGetCommAsyncError";
    hccl_call(FUNCTION, || {
        result.set_with("asyncError", || {
            let failure = COMMUNICATORS.get(comm)?.check().err();
            Ok(failure.map_or(0, |error| Failure::from(error).report(FUNCTION).hccl))
        })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclCommWorkingDevNicSet(
    comm: Handle,
    ranks: In<u32>,
    use_backup: In<u8>,
    count: u32,
) -> c_int {
    hccl_call("HcclCommWorkingDevNicSet", || {
        let member = COMMUNICATORS.get(comm)?;
        let (size, count) = (member.size(), count as usize);
        require!(count <= size, "nRanks is {count}, but the communicator has {size} ranks");
        // SAFETY: the C caller gives both arrays `nRanks` entries.
        let (ranks, flags) =
            unsafe { (ranks.array("ranks", count)?, use_backup.array("useBackup", count)?) };
        let moves = ranks.iter().zip(flags).map(|(&rank, &flag)| (rank as usize, flag != 0));
        Ok(member.use_backup(&Vec::from_iter(moves))?)
    })
}
