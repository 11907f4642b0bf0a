//! Where a rank runs, by what the kernel says. Root names and process ids mislead in containers.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::network::lasting_addresses;
use crate::sys::machine;
use crate::sys::process::{namespace, user};

/// Ranks of equal places reach one another's abstract sockets, so they are on one server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Place {
    /// One boot of one kernel.
    pub machine: [u8; 16],
    pub network_namespace: u32,
    /// A digest of the namespace's addresses. Clones of a running virtual machine have its boot id.
    pub addresses: [u8; 7],
    pub user: u32,
}

impl Place {
    pub fn here() -> Self {
        let digest = Sha256::digest(machine::boot_id());
        let addresses = Sha256::digest(format!("{:?}", lasting_addresses()));
        Self {
            machine: std::array::from_fn(|index| digest[index]),
            network_namespace: namespace("net") as u32,
            addresses: std::array::from_fn(|index| addresses[index]),
            user: user(),
        }
    }

    pub fn shares_loopback_with(&self, other: &Self) -> bool {
        self.may_share_loopback_with(other) && self.addresses == other.addresses
    }

    /// Also true of a clone, and of this place before its addresses changed.
    pub fn may_share_loopback_with(&self, other: &Self) -> bool {
        (self.machine, self.network_namespace) == (other.machine, other.network_namespace)
    }
}

/// Tells apart the processes of one machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Process {
    pub namespace: u64,
    pub id: u32,
}

impl Process {
    pub fn this() -> Self {
        Self { namespace: namespace("pid"), id: std::process::id() }
    }
}
