//! Making and destroying communicators.

use std::ffi::c_int;

use hccl::{Communicator, RootInfo};

use crate::failure::{hccl_call, null, out};
use crate::handles::{Handle, Handles};

pub static COMMUNICATORS: Handles<Communicator> = Handles::new("communicator", 0x43);

/// The part of an `HcclRootInfo` that is used. Some clients keep no more.
type RootBytes = [u8; RootInfo::LEN];

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclGetRootInfo(root: *mut RootBytes) -> c_int {
    hccl_call("HcclGetRootInfo", || {
        // SAFETY: the header's contract.
        unsafe { out("rootInfo", root) }?.write(RootInfo::new()?.to_bytes());
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclCommInitRootInfo(
    ranks: u32,
    root: *const RootBytes,
    rank: u32,
    comm: *mut Handle,
) -> c_int {
    hccl_call("HcclCommInitRootInfo", || {
        // SAFETY: the header's contract.
        let (root, comm) = unsafe { (root.as_ref(), out("comm", comm)?) };
        let root = RootInfo::from_bytes(root.ok_or_else(|| null("rootInfo"))?)?;
        comm.write(COMMUNICATORS.insert(Communicator::new(
            &root,
            rank as usize,
            ranks as usize,
        )?)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommDestroy(comm: Handle) -> c_int {
    hccl_call("HcclCommDestroy", || COMMUNICATORS.remove(comm).map(drop))
}
