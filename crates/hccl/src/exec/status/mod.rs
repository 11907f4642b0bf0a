//! What this user's jobs are doing, as `hccl status` shows it.
//!
//! Each rank keeps a page, which others on its machine can read even while it is stopped. The page
//! also tells an observer how to ask the job for the state of all its ranks.
//!
//! ```
//! let world = hccl::Communicator::from_env()?;
//! world.barrier()?;
//! let ranks = hccl::internal::status::ranks();
//! let this = ranks.iter().find(|rank| rank.process == std::process::id()).unwrap();
//! assert_eq!((this.call.as_deref(), this.is_in_call), (Some("Barrier #0"), false));
//! # Ok::<(), hccl::Error>(())
//! ```

mod answer;
mod observer;
mod page;

use std::time::Duration;

pub(super) use answer::Status;
pub use observer::jobs;
pub use page::ranks;
pub(super) use page::{Lookups, Page};

/// How many of a rank's waits are shown.
const MOST_WAITS: usize = 32;

/// A communicator that ranks have joined, with all that has been made from it.
#[derive(Clone, Debug, Default)]
pub struct Job {
    /// In order. If no rank could be asked, these are only the ones on this machine.
    pub ranks: Vec<Rank>,
    /// Who holds up whom, the longest stall first.
    pub verdicts: Vec<Verdict>,
    /// Whether its ranks on this machine are in the caller's network namespace, and so can be asked.
    pub is_in_reach: bool,
}

/// The cause of a stall.
#[derive(Clone, Debug)]
pub struct Verdict {
    /// As in the stall warning, but with global ranks.
    pub sentence: String,
    /// The rank at the end of the chain, or the least of a cycle, if it is of this job.
    pub culprit: Option<usize>,
}

/// What has come of asking a rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    /// No answer came in time.
    Silent,
    /// It has exited, or closed its last communicator.
    Exited,
    /// It has told its state.
    Answering,
    /// No rank has passed the question on.
    #[default]
    NotAsked,
}

/// One rank of a communicator that it joined. Its subsets and shrunk communicators count as part of
/// that one, whose numbers ranks keep here.
#[derive(Clone, Debug, Default)]
pub struct Rank {
    /// The same for all ranks of the communicator.
    pub job: u64,
    /// The communicator's [name](crate::Config::name).
    pub name: Option<String>,
    /// Its number.
    pub rank: usize,
    /// The number that its framework knows it by. It is the same, unless that has said otherwise.
    pub global_rank: usize,
    /// How many ranks the communicator has, on all servers.
    pub size: usize,
    /// The name of its server.
    pub host: String,
    /// Whether it has answered. If not, its state is known only if it is on this machine.
    pub presence: Presence,
    /// Whether its state is known.
    pub is_known: bool,
    /// The id of its process.
    pub process: u32,
    /// Whether a signal or a debugger has stopped that process, which shows only on its machine.
    pub is_stopped: bool,
    /// The last call that it started, such as "AllReduce #3".
    pub call: Option<String>,
    /// That call's count, type, reduction and root.
    pub arguments: Option<String>,
    /// Whether it has started a call that is not over.
    pub is_in_call: bool,
    /// Its calls that have not moved for 50 ms or more, the oldest first.
    pub waits: Vec<Wait>,
    /// The latest error that failed one of its communicators.
    pub failure: Option<String>,
}

/// A call that is waiting.
#[derive(Clone, Debug, Default)]
pub struct Wait {
    /// Such as "Recv #0 from rank 2".
    pub call: String,
    /// The rank that it is waiting for.
    pub peer: usize,
    /// How long it has not moved.
    pub lasting: Duration,
    /// The name of the call's communicator.
    pub group: Option<String>,
    /// The waiter's and the peer's ranks in that communicator.
    pub in_group: Option<(usize, usize)>,
    /// As in a [`Verdict`].
    pub culprit: Option<usize>,
}
