//! RDMA between two endpoints, over RoCE or InfiniBand.
//!
//! A TCP link sets it up, carries the control packets and shows the peer's death. Its messages go
//! through a [`Pipe`](pipe::Pipe), or [directly](direct) from one user's buffer to the other's.

mod adapter;
mod connection;
mod direct;
mod fault;
mod ffi;
mod note;
mod pipe;
mod ports;
#[cfg(all(test, not(loom)))]
mod tests;
mod verbs;

pub(crate) use adapter::Adapter;
pub(crate) use connection::{Connection, Trouble};
pub(crate) use direct::{Destination, Outgoing, Step};
pub(crate) use note::Note;

use crate::log::Level;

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

/// How loudly to say that RDMA is not used. On most machines that is no news.
pub(crate) fn level_of_fallback() -> Level {
    if ports::devices(ports::SYSFS.as_ref()).is_empty() { Level::Info } else { Level::Warning }
}

impl Settings {
    /// Why no port of this machine fits, if none does.
    pub fn obstacle(&self) -> Option<String> {
        ports::choose(ports::SYSFS.as_ref(), self, None).and_then(|_| ffi::Library::get()).err()
    }
}
