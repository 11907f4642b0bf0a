//! Calls on a GPU. Each is an ordinary job, so its matching, its timeout and its blame are the host's.
//!
//! The driver may block, so it is never called under the engine's lock. A [`GpuCall`] queues work on
//! its stream between the polls of its job, and the job only moves messages.

mod allocation;
mod backend;
mod blame;
mod call;
mod events;
mod flags;
mod footprint;
mod mailbox;
mod mappings;
mod peers;
mod pool;
mod relay;
mod served;
mod staging;

pub(crate) use allocation::Allocation;
pub(crate) use blame::StreamWait;
pub(super) use call::GpuPart;
pub(crate) use call::{AttachedGpu, GpuCall};
pub(crate) use events::Events;
pub(crate) use flags::{Flags, MAX_RANKS};
pub(crate) use mappings::{Location, Mappings};
pub(crate) use peers::{Mate, Peers, Sharing};
pub(crate) use staging::Slots;

use crate::base::{Error, ErrorKind};

pub(crate) fn from_driver(error: hcomm::cuda::Error) -> Error {
    use hcomm::cuda::Error::*;
    let kind = match error {
        Unavailable(_) => ErrorKind::Unsupported,
        NoSuchDevice { .. } | Forked => ErrorKind::InvalidArgument,
        OutOfMemory(_) => ErrorKind::OutOfMemory,
        Unusable(_) | Faulted { .. } | Refused { .. } => ErrorKind::System,
    };
    Error::new(kind, error)
}

pub(crate) fn unsupported(what: &str, advice: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("calls on a GPU do not support {what}; {advice}"))
}
