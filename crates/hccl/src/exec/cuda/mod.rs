//! Calls on a GPU. Their data moves outside the endpoint, which only has the ranks agree.

mod backend;
mod blame;
mod flags;
mod peers;
mod staging;

pub(crate) use backend::{Fault, GpuCall};
pub(crate) use blame::PeerWait;
pub(crate) use flags::{Flags, MAX_RANKS};
pub(crate) use peers::{Label, Milestone, Peers};
pub(crate) use staging::{Exported, Staging};

use crate::base::{Error, ErrorKind};

pub(crate) fn from_driver(error: hcomm::cuda::Error) -> Error {
    use hcomm::cuda::Error::*;
    let kind = match error {
        Unavailable(_) => ErrorKind::Unsupported,
        NoSuchDevice { .. } | Forked => ErrorKind::InvalidArgument,
        OutOfMemory(_) => ErrorKind::OutOfMemory,
        Refused { .. } => ErrorKind::System,
    };
    Error::new(kind, error)
}

pub(crate) fn unsupported(what: &str, advice: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("calls on a GPU do not support {what}; {advice}"))
}
