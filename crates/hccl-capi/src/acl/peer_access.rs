//! Access between the devices of one process. Their memory is the host's, so they always have it.

use std::ffi::c_int;

use super::context;
use super::device::{self, Device};
use crate::failure::{Result, acl_call, require};
use crate::pointers::Out;

fn check_peer(device: Device, peer: i32) -> Result {
    let peer = device::checked("peerDeviceId", peer)?;
    require!(peer != device, "peerDeviceId is {peer}, the device itself; name another");
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtDeviceCanAccessPeer(can: Out<i32>, device: i32, peer: i32) -> c_int {
    acl_call("aclrtDeviceCanAccessPeer", || {
        check_peer(device::checked("deviceId", device)?, peer)?;
        can.set("canAccessPeer", 1)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtDeviceEnablePeerAccess(peer: i32, flags: u32) -> c_int {
    acl_call("aclrtDeviceEnablePeerAccess", || {
        require!(flags == 0, "flags is {flags}; pass 0");
        check_peer(context::device()?, peer)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtDeviceDisablePeerAccess(peer: i32) -> c_int {
    acl_call("aclrtDeviceDisablePeerAccess", || check_peer(context::device()?, peer))
}
