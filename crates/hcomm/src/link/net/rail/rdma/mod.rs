//! The RDMA rail, over RoCE or InfiniBand.
//!
//! The TCP rail sets it up, carries the control packets and shows the peer's exit. Messages go
//! through a pipe of bytes, or directly from one user's buffer to the other's.

mod adapter;
mod direct;
mod fault;
mod ffi;
mod note;
mod pipe;
mod ports;
mod rail;
#[cfg(all(test, not(loom)))]
mod tests;
mod verbs;

pub(crate) use adapter::Adapter;
pub(crate) use direct::Destination;
pub(crate) use note::Note;
pub(crate) use rail::{Rdma, Trouble};

use crate::sys::rdma::SYSFS;

/// A shorter block is copied in less time than it takes to offer its place.
pub const DIRECT_FROM: usize = 256 << 10;

/// What the user has said about RDMA.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// When to use it.
    pub usage: Usage,
    /// The device's name.
    pub device: Option<String>,
    /// Its port, from 1.
    pub port: Option<u8>,
    /// The entry of the port's GID table.
    pub gid_index: Option<u8>,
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
}
