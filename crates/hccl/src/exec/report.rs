//! What a communicator says about its calls: in errors, in the log and in traces.

use std::fmt::Display;

use hcomm::log::{self, Level};
use hcomm::{Envelope, Fingerprint};
use serde_json::json;

use super::group::Group;
use crate::base::{Error, ErrorKind, Result, trace};
use crate::call::{CallName, Pattern, Signature};

impl Group {
    /// The error for a call that the endpoint `peer` makes differently. It is `Err` if the
    /// fingerprints do not show how.
    pub fn mismatch(
        &self,
        ours: &Envelope,
        peer: usize,
        theirs: Fingerprint,
    ) -> Result<Error, Error> {
        let (us, them, call) = (self.position.rank, self.name(peer), CallName(ours, None));
        let error = |what: String| {
            let message =
                format!("in {call}, {what}; make the same calls in the same order on both");
            Error::new(ErrorKind::Mismatch, message)
                .blaming([us].into_iter().chain(self.rank_of(peer)))
        };
        let signatures =
            Signature::from_fingerprint(ours.fingerprint).zip(Signature::from_fingerprint(theirs));
        match signatures.and_then(|(ours, theirs)| ours.difference(&theirs)) {
            Some((name, here, there)) => {
                Ok(error(format!("{name} is {here} on rank {us} but {there} on {them}")))
            }
            None => Err(error(format!(
                "rank {us} and {them} differ in their counts, their config or an earlier call"
            ))),
        }
    }

    /// An endpoint, as this communicator's user knows it.
    pub fn name(&self, endpoint: usize) -> String {
        match self.rank_of(endpoint) {
            Some(rank) => format!("rank {rank}"),
            None => format!("rank {endpoint} of the first communicator"),
        }
    }

    /// What tells it from a rank's other communicators, in a chain of waits.
    pub fn label(&self) -> Option<String> {
        let shown = &self.members[..self.members.len().min(8)];
        let more = if shown.len() < self.members.len() { " and more" } else { "" };
        match &self.settings.name {
            Some(name) => Some(format!("{:?}", name.chars().take(40).collect::<String>())),
            None => (self.origin != 0).then(|| format!("the subset {shown:?}{more}")),
        }
    }

    fn title(&self) -> String {
        let (rank, ranks) = (self.position.rank, self.position.ranks);
        match &self.settings.name {
            Some(name) => format!("rank {rank} of {ranks} in {name}"),
            None => format!("rank {rank} of {ranks}"),
        }
    }

    #[cold]
    pub fn log(&self, level: Level, message: impl Display) {
        log::write(level, format_args!("{}: {message}", self.title()));
    }

    /// Users search logs for the prefix.
    #[cold]
    pub fn log_call(&self, level: Level, prefix: &str, call: &Envelope, pattern: Option<Pattern>) {
        if let Some(signature) = Signature::from_fingerprint(call.fingerprint) {
            self.log(level, format_args!("{prefix}{}: {signature}", CallName(call, pattern)));
        }
    }

    /// For this many `calls` that run together, of which this is the `first`.
    #[cold]
    pub fn start_span(
        &mut self,
        first: CallName<'_>,
        calls: usize,
        bytes: usize,
    ) -> Option<Box<trace::Span>> {
        let call = first.to_string();
        let name = if calls > 1 { "BatchSendRecv" } else { call.split(' ').next()? };
        let arguments = Signature::from_fingerprint(first.0.fingerprint)?.to_string();
        let details = json!({"call": call, "arguments": arguments, "bytes": bytes});
        let track = self.idle_tracks.pop().unwrap_or_else(|| trace::Track::new(self.title()));
        Some(Box::new(trace::Span::new(track, name.to_owned(), details)))
    }

    #[cold]
    pub fn end_span(&mut self, span: trace::Span, failure: Option<&Error>) {
        self.idle_tracks.push(span.finish(failure));
    }
}
