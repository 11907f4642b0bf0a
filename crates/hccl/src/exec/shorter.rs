//! Receives that take a shorter send, as Gloo's do.
//!
//! Such a receive runs as any other until its first message shows the send's count. It then becomes
//! a receive of that count, and meets the same message again.

use super::execution::Execution;
use super::group::Group;
use super::host::Turn;
use super::state::{GroupId, State};
use crate::call::{Pattern, Request, Signature};

impl State {
    /// Holds for the receives that start from now on.
    pub fn accept_shorter_sends(&mut self, id: GroupId) {
        self.group(id).accepts_shorter_sends = true;
    }
}

impl Group {
    #[inline(always)]
    pub fn may_be_shorter(&self, request: &Request<'_>) -> bool {
        self.accepts_shorter_sends
            && matches!(request.pattern, Pattern::Recv { .. } | Pattern::RecvAny)
    }
}

impl Execution {
    /// The peer's call, if `error` says only that it sends fewer elements, and that is allowed.
    pub fn shorter_send(&self, error: &hcomm::Error) -> Option<Signature> {
        let hcomm::Error::Mismatch { ours, theirs, .. } = *error else { return None };
        let ([room, our_rest], [count, their_rest]) = (ours.fingerprint, theirs);
        // Once a chunk has come, a NIC may have been offered the whole buffer.
        let is_allowed = self.host.may_be_shorter && self.cursor.chunk == 0;
        Signature::from_fingerprint(theirs)
            .filter(|_| is_allowed && count < room && our_rest == their_rest)
    }

    /// Goes on with a shorter send's count, or else fails with `error`.
    #[cold]
    pub fn shorten(
        &mut self,
        error: Box<hcomm::Error>,
        group: &mut Group,
        turn: &mut Turn<'_>,
    ) -> hcomm::Result<bool> {
        let Some((send, pattern)) = self.shorter_send(&error).zip(self.pattern) else {
            return Err(error);
        };
        let bytes = send.count as usize * send.data_type.size();
        self.host.chunks.truncate(bytes, group.piece_length(pattern, bytes));
        (self.envelope.fingerprint[0], self.host.may_be_shorter) = (send.count, false);
        self.advance(group, turn)
    }
}
