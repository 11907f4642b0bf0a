//! The RDMA rails, over RoCE or InfiniBand.
//!
//! TCP carries the frames while none is open, and shows the peer's exit. Frames go through a pipe of
//! bytes, and long messages may go directly from one user's buffer to the other's.
//!
//! | File | Job |
//! |---|---|
//! | `ports`, `adapter` | an endpoint's ports |
//! | `rails`, `pairing`, `note` | a link's rails, and which ports they join |
//! | `rail`, `connecting`, `pipe` | one of them |
//! | `direct`, `placer` | direct writes: where they may go, and making them |
//! | `verbs`, `ffi`, `fault` | `libibverbs` |

mod adapter;
mod connecting;
mod direct;
mod fault;
mod ffi;
mod note;
mod pairing;
mod pipe;
mod placer;
mod ports;
mod rail;
mod rails;
#[cfg(all(test, not(loom)))]
mod tests;
mod verbs;

pub(crate) use adapter::Adapter;
pub(crate) use direct::Destination;
pub(crate) use note::Note;
pub(crate) use rails::Rdma;

use crate::sys::rdma::SYSFS;

/// A shorter block is copied in less time than it takes to offer its place.
pub const DIRECT_FROM: usize = 256 << 10;

/// What the user has said about RDMA.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// When to use it.
    pub usage: Usage,
    /// The devices that it may use, each with one of its ports, from 1, or with all. Empty for any.
    pub devices: Vec<(String, Option<u8>)>,
    /// The entry of the port's GID table.
    pub gid_index: Option<u8>,
    /// The entry of its table of partition keys.
    pub pkey_index: Option<u16>,
    /// A ceiling on the path's MTU, in bytes.
    pub mtu: Option<u32>,
    /// The packets' traffic class.
    pub traffic_class: Option<u8>,
    /// Their service level.
    pub service_level: Option<u8>,
    /// A packet is sent again after 4.096 µs times 2 to this power.
    pub timeout: Option<u8>,
    /// How often it is sent again.
    pub retries: Option<u8>,
}

/// When RDMA carries the messages between servers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Usage {
    /// For each pair that it works for.
    #[default]
    IfPossible,
    /// A pair that it does not work for is an error.
    Always,
    /// Not at all.
    Never,
}

impl Settings {
    /// Whether RDMA is allowed, and a port of this machine fits.
    pub fn is_usable(&self) -> bool {
        self.usage != Usage::Never && self.obstacle().is_none()
    }

    /// Why no port of this machine fits, if none does.
    pub fn obstacle(&self) -> Option<String> {
        ports::choose(SYSFS.as_ref(), self, None).and_then(|_| ffi::Library::get()).err()
    }

    fn admits(&self, device: &str, port: u8) -> bool {
        let names = |(name, only): &(String, Option<u8>)| {
            name == device && only.is_none_or(|only| only == port)
        };
        self.devices.is_empty() || self.devices.iter().any(names)
    }
}
