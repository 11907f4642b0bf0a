//! Who polls what, and when: the one [`driver`] loop, the lock around an engine, streams' queues,
//! and the library's own threads.
//!
//! Whichever thread waits for a call does its work, since handing over to another thread costs
//! more than a small collective. The [`progress`] thread steps in when nobody is waiting.
//!
//! Locks are taken in this order: a waiting list, a stream's queue, a graph's runner, buffers' users,
//! a runtime.

mod callback;
pub(crate) mod clock;
mod driver;
mod elastic;
#[cfg(feature = "cuda")]
pub(crate) mod gpu;
mod member;
mod progress;
mod queue;
mod runtime;
mod sides;
mod task;
mod worker;
mod write;

pub(crate) use callback::Callbacks;
pub(crate) use driver::{LONGEST_SHARED_NAP, sweep, wait};
pub(crate) use elastic::Elastic;
pub(crate) use member::Member;
pub(crate) use queue::{Halt, Queue};
pub(crate) use runtime::Runtime;
pub(crate) use sides::Batch;
pub(crate) use task::{After, Local, RECHECK, Replay, ReplayRun, Task};
pub(crate) use write::{Bytes, Write};
