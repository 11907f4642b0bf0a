//! The one error type.

use std::fmt::Display;

use hcomm::bootstrap::Refusal;
use serde::{Deserialize, Serialize};

/// The result of everything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, broadly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a variable is wrong. Nothing was sent, and the communicator stays usable.
    InvalidArgument,
    /// A buffer is null, though the call needs it. The communicator stays usable.
    NullBuffer,
    /// The request makes sense, but this library cannot meet it. The communicator stays usable.
    Unsupported,
    /// A buffer is in use elsewhere, an event has yet to be reached, or another thread is
    /// shrinking. The communicator stays usable.
    Busy,
    /// Ranks disagree about a call or a setting.
    Mismatch,
    /// A rank that was needed has exited, or has closed its communicator.
    PeerLost,
    /// A wait lasted longer than allowed.
    Timeout,
    /// A rank called [`abort`](crate::Communicator::abort), panicked or cancelled a stream, the
    /// communicator is closed, or too few ranks are left to [`shrink`](crate::Communicator::shrink) it.
    Aborted,
    /// Memory ran out.
    OutOfMemory,
    /// The operating system refused something.
    System,
    /// As [`PeerLost`](Self::PeerLost), for a connection that could not be made again while
    /// `HCCL_OP_RETRY_ENABLE` or `HCCL_OP_RETRY_PARAMS` is set.
    RetryFailed,
    /// A rank has suspended the communicator or aborted a stream, through the C interface.
    Suspended,
}

/// A failure, with a message that says who, in what, and what to do next.
///
/// Unless its [`kind`](Self::kind) says otherwise, the communicator has failed on every rank, and
/// the outputs of its unfinished calls are unspecified. Other communicators go on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(pub(crate) Box<Details>);

/// What travels between ranks. Serializing [`Error`] itself would make this layout public.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Details {
    kind: ErrorKind,
    message: String,
    ranks: Vec<usize>,
    are_lost: bool,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        let message = message.to_string();
        Self(Box::new(Details { kind, message, ranks: Vec::new(), are_lost: false }))
    }

    #[cold]
    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    pub(crate) fn blaming(mut self, ranks: impl IntoIterator<Item = usize>) -> Self {
        self.0.ranks.extend(ranks);
        self.0.ranks.sort_unstable();
        self.0.ranks.dedup();
        self
    }

    /// An error that a peer has sent may blame anybody.
    pub(crate) fn among(mut self, ranks: usize) -> Self {
        self.0.ranks.retain(|&rank| rank < ranks);
        self
    }

    /// As [`blaming`](Self::blaming), for ranks that the rest must do without.
    pub(crate) fn losing(mut self, ranks: impl IntoIterator<Item = usize>) -> Self {
        self.0.are_lost = true;
        self.blaming(ranks)
    }

    pub(crate) fn lost_ranks(&self) -> &[usize] {
        if self.0.are_lost { &self.0.ranks } else { &[] }
    }

    pub(crate) fn with_note(mut self, note: impl Display) -> Self {
        self.0.message += &format!("; {note}");
        self
    }

    /// Says who met the error, and in what.
    #[cold]
    pub(crate) fn met_by(mut self, rank: usize, activity: impl Display) -> Self {
        // A mismatch names its call for the ranks that are in another.
        let cause = self.0.message.strip_prefix(&format!("in {activity}, "));
        self.0.message = format!("rank {rank}: {activity}: {}", cause.unwrap_or(&self.0.message));
        self
    }

    /// Not `From`, which would make `hcomm` part of this crate's interface.
    #[cold]
    pub(crate) fn from_hcomm(error: Box<hcomm::Error>) -> Self {
        use hcomm::Error as Below;
        let (kind, ranks) = match &*error {
            Below::System { source, .. } if source.kind() == std::io::ErrorKind::OutOfMemory => {
                (ErrorKind::OutOfMemory, vec![])
            }
            Below::OutOfMemory(_) => (ErrorKind::OutOfMemory, vec![]),
            Below::System { .. } | Below::Damaged(_) => (ErrorKind::System, vec![]),
            Below::Exited(_) | Below::Broken(_) | Below::Revoked(_) => {
                (ErrorKind::PeerLost, vec![])
            }
            Below::NoRdma(_) => (ErrorKind::Unsupported, vec![]),
            Below::Mismatch { .. } => (ErrorKind::Mismatch, vec![]),
            Below::Bootstrap(refusal) => match refusal {
                Refusal::Damaged | Refusal::Stale | Refusal::Launcher(_) | Refusal::Taken => {
                    (ErrorKind::InvalidArgument, vec![])
                }
                Refusal::Table(_) | Refusal::Network(_) | Refusal::Running { .. } => {
                    (ErrorKind::InvalidArgument, vec![])
                }
                Refusal::Unsupported(_) => (ErrorKind::Unsupported, vec![]),
                Refusal::Root(_) => (ErrorKind::System, vec![]),
                Refusal::Protocol { .. } => (ErrorKind::Mismatch, vec![]),
                Refusal::Duplicate { rank, .. } => (ErrorKind::Mismatch, vec![*rank]),
                Refusal::Disagreement { ranks, .. } => {
                    (ErrorKind::Mismatch, vec![ranks.0, ranks.1])
                }
                Refusal::Left(member) | Refusal::Failed { member, .. } => {
                    (ErrorKind::PeerLost, vec![member.rank])
                }
                Refusal::Unresponsive(members) => {
                    (ErrorKind::Timeout, members.iter().map(|member| member.rank).collect())
                }
                Refusal::Missing { ranks, .. } => (ErrorKind::Timeout, ranks.clone()),
                Refusal::Silent { .. } | Refusal::NoRoot { .. } => (ErrorKind::Timeout, vec![]),
                Refusal::Unreachable { ranks, .. } => (ErrorKind::PeerLost, vec![ranks.0, ranks.1]),
            },
        };
        Self::new(kind, error).blaming(ranks)
    }

    /// What went wrong, broadly.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The ranks at fault, in ascending order, where that is known: one that is lost or late, or
    /// the two that disagree.
    pub fn ranks(&self) -> &[usize] {
        &self.0.ranks
    }
}

#[test]
fn errors_are_as_recorded() {
    test_golden::postcard::<Details>("error");
}
