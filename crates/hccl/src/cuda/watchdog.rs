//! Watching the waits that the engine cannot see, and freeing a stream from a hopeless one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use hcomm::Envelope;

use super::board::{Board, Line};
use crate::call::{CallName, Pattern};
use crate::engine::{Engine, GroupId, Vigil};
use crate::error::{Error, Result};
use crate::sync::Lock;

const TICK: Duration = Duration::from_millis(5);

/// A call, as errors name it.
#[derive(Clone, Copy)]
pub(super) struct Label(pub Envelope, pub Pattern);

impl Label {
    pub fn name(&self) -> CallName<'_> {
        CallName(&self.0, Some(self.1))
    }
}

/// A signal that a stream of this rank is to give, or to wait for.
#[derive(Clone, Copy)]
pub(super) struct Milestone {
    pub line: Line,
    pub count: u32,
    pub call: Label,
}

/// What a rank's callers share with its watchdog.
pub(super) struct Post {
    pub engine: Arc<Engine>,
    pub group: GroupId,
    pub rank: usize,
    pub board: Board,
    /// In the order in which they were queued.
    milestones: Lock<VecDeque<Milestone>>,
    is_dismissed: AtomicBool,
}

impl Post {
    /// Fails the communicator if a wait for `peer` has become hopeless, and returns its failure.
    pub fn judge(&self, vigil: &mut Vigil, peer: usize, call: &Label) -> Result<()> {
        match self.board.spoiler() {
            Some(spoiler) => vigil.mourn(&mut self.engine.lock(), self.group, spoiler),
            None => vigil.judge(&mut self.engine.lock(), self.group, peer, call.name()),
        }
    }

    /// Fails if a call that has passed its stream may have read nonsense.
    pub fn check_unspoilt(&self) -> Result<()> {
        let mut vigil = Vigil::new();
        while let Some(spoiler) = self.board.spoiler() {
            vigil.mourn(&mut self.engine.lock(), self.group, spoiler)?;
            thread::sleep(TICK);
        }
        Ok(())
    }

    fn watch(&self) {
        let (mut vigil, mut has_failed) = (Vigil::new(), false);
        while !self.is_dismissed.load(Acquire) {
            let mut milestones = self.milestones.lock();
            let passed = milestones.iter().take_while(|it| self.board.is_given(it.line, it.count));
            let passed = passed.count();
            milestones.drain(..passed);
            let next = milestones.front().copied();
            drop(milestones);
            if passed > 0 {
                vigil = Vigil::new();
            }
            match next {
                _ if has_failed => self.board.release(self.rank),
                Some(Milestone { line, count, call }) => {
                    // By now the call may have ended well, and its caller closed the communicator.
                    has_failed = self.judge(&mut vigil, line.from, &call).is_err()
                        && !self.board.is_given(line, count);
                }
                None => {
                    thread::park();
                    vigil = Vigil::new();
                    continue;
                }
            }
            thread::park_timeout(TICK);
        }
    }
}

/// A thread that sleeps while this rank's streams have no calls.
pub(super) struct Watchdog {
    pub post: Arc<Post>,
    thread: Option<JoinHandle<()>>,
}

impl Watchdog {
    pub fn start(engine: Arc<Engine>, group: GroupId, rank: usize, board: Board) -> Result<Self> {
        let (milestones, is_dismissed) = Default::default();
        let post = Arc::new(Post { engine, group, rank, board, milestones, is_dismissed });
        let shared = post.clone();
        let thread = thread::Builder::new().name("hccl-gpu".into()).spawn(move || shared.watch());
        Ok(Self { post, thread: Some(thread.map_err(Error::no_thread)?) })
    }

    pub fn expect(&self, milestone: Milestone) {
        let mut milestones = self.post.milestones.lock();
        milestones.push_back(milestone);
        if let (1, Some(watching)) = (milestones.len(), &self.thread) {
            watching.thread().unpark();
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.post.is_dismissed.store(true, Release);
        if let Some(watching) = self.thread.take() {
            watching.thread().unpark();
            let _ = watching.join();
        }
    }
}
