//! Finding the rank at fault, and going on without it.
//!
//! Nothing here reads a clock or touches a link. It is handed the time and the peers' messages,
//! and leaves its own in an [`Outbox`], so tests run it on a simulated network. Ranks are known by
//! their endpoints. Two ranks' messages keep their order, but any may be lost.

mod blame;
mod exits;
pub(crate) mod report;
mod shrink;
#[cfg(test)]
mod simulation;
mod stopwatch;
pub(crate) mod survey;
mod wait;
mod warnings;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) use blame::{Blame, Cause, Node, WaitEdge};
pub(crate) use exits::Exits;
pub(crate) use shrink::{MAX_EXCLUDED, ShrinkError, Shrinks};
pub(crate) use stopwatch::Stopwatch;
pub(crate) use wait::Wait;
pub(crate) use warnings::Warnings;

/// A peer that has not answered for this long is unresponsive.
const SILENCE: Duration = Duration::from_secs(2);

/// As [`SILENCE`], for a wait too short to allow that much.
fn silence_within(wait: Duration) -> Duration {
    SILENCE.min(wait / 2)
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    /// Why the sender is not doing what the receiver's wait of this number needs.
    Answer(u64, Blame),
    Exit(usize),
    Warning(warnings::Message),
    Shrink(shrink::Message),
}

/// Messages to post, each with its receiver, which may be the sender itself.
pub(crate) type Outbox = Vec<(usize, Message)>;
