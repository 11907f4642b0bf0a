//! What can go wrong below the collectives. Callers add the rank and the call.

use std::io;

use crate::wire::{Envelope, Fingerprint, Refusal, Wanted};

/// A failure of memory, a link or the bootstrap. Peers are named by their endpoint's rank.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A system call failed.
    #[error("cannot {action}: {source}{}", advice(source))]
    System {
        /// What was being done.
        action: &'static str,
        /// The kernel's answer.
        source: io::Error,
    },
    /// An allocation does not fit.
    #[error("cannot allocate {0} bytes of shareable memory; free some, or ask for less")]
    OutOfMemory(usize),
    /// The peer has gone, and what it left behind does not meet the need.
    #[error("rank {0} has gone")]
    Exited(usize),
    /// The peer may be alive, but the link to it has a [fault](crate::Endpoint::fault).
    #[error("the link to rank {0} has broken")]
    Broken(usize),
    /// RDMA is required, and this rank cannot use it.
    #[error("HCCL_LINK is roce, but {0}")]
    NoRdma(String),
    /// The peer gave up on a call while this rank was reading its buffer.
    #[error("rank {0} has taken its buffer back")]
    Revoked(usize),
    /// The peer wrote something that no version of this library writes.
    #[error("rank {0} sent a damaged message")]
    Damaged(usize),
    /// The peer's message belongs to a different call.
    #[error("rank {peer} is in a different call")]
    Mismatch {
        /// The sender.
        peer: usize,
        /// This rank's call.
        ours: Envelope,
        /// The fingerprint that its message carries.
        theirs: Fingerprint,
    },
    /// The ranks did not all join.
    #[error(transparent)]
    Bootstrap(Refusal),
}

/// The result of most things in this crate. Boxed, a small result stays in registers.
pub type Result<T, E = Box<Error>> = std::result::Result<T, E>;

impl From<Refusal> for Box<Error> {
    fn from(refusal: Refusal) -> Self {
        Box::new(Error::Bootstrap(refusal))
    }
}

/// For `map_err`: names what a failed system call was for.
pub(crate) fn failed_to<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Box<Error> {
    move |source| Box::new(Error::System { action, source: source.into() })
}

fn advice(source: &io::Error) -> &'static str {
    // EMFILE and ENFILE have no `ErrorKind`. Linux numbers them alike on every processor.
    match (source.raw_os_error(), source.kind()) {
        (Some(24 | 23), _) => "; raise the descriptor limit with `ulimit -n`",
        (_, io::ErrorKind::OutOfMemory) => "; free memory, or raise the limit with `ulimit -v`",
        _ => "",
    }
}

impl Wanted<'_> {
    /// Whether `peer`'s message with this one's key is for the same call.
    #[inline]
    pub fn check(&self, peer: usize, theirs: Fingerprint, len: usize) -> Result<()> {
        if theirs == self.envelope.fingerprint && len == self.len {
            return Ok(());
        }
        Err(Error::Mismatch { peer, ours: *self.envelope, theirs }.into())
    }
}
