//! A rank's lasting waits, and which of them keeps it from a call that a peer asks about.
//!
//! A rank that has joined more than once has an engine for each time. A wait in one may hold up a
//! call of another, through a thread or a stream, so the process has a table of them all.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

use hcomm::Key;

use crate::base::{Lock, PerProcess};
use crate::call::lane::{ON_GPU_STREAM, PAIRWISE};
use crate::health::{Blame, Node, Outbox, Wait, WaitEdge};

/// Shorter waits are routine, and stay off that table and the status page.
const NOTEWORTHY: Duration = Duration::from_millis(50);

/// By waiter and number.
type Table = BTreeMap<(Node, u64), (Threads, Blame)>;

/// Its lock comes after a runtime's.
static ALL: PerProcess<Lock<Table>> = PerProcess::new(Lock::default);

thread_local!(static IS_BACKGROUND: Cell<bool> = const { Cell::new(false) });

/// A running thread. It is cheaper to get than a `ThreadId`.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Thread(usize);

impl Thread {
    #[inline(always)]
    pub fn current() -> Self {
        IS_BACKGROUND.with(|flag| Self(std::ptr::from_ref(flag).addr()))
    }
}

/// Says that this thread is the library's own, so that its waiting keeps no user from a call.
pub(crate) fn work_in_background() {
    IS_BACKGROUND.set(true);
}

#[derive(Clone, Copy)]
struct Threads {
    issuer: Thread,
    /// The user's thread that is waiting for the call, if one is.
    blocked: Option<Thread>,
}

struct Entry {
    wait: Wait,
    key: Key,
    threads: Threads,
    /// When it began, once it is noteworthy.
    since: Option<Duration>,
}

pub(super) struct Waits {
    /// The thread that last made a call, and so is likely to make the next.
    pub caller: Thread,
    /// The oldest first.
    entries: BTreeMap<u64, Entry>,
    numbered: u64,
}

impl Waits {
    pub fn new() -> Self {
        Self { caller: Thread::current(), entries: BTreeMap::new(), numbered: 0 }
    }

    pub fn new_number(&mut self) -> u64 {
        self.numbered += 1;
        self.numbered
    }

    pub fn get(&mut self, number: u64) -> Option<&mut Wait> {
        self.entries.get_mut(&number).map(|entry| &mut entry.wait)
    }

    /// Notes that the calling thread has `waited` as `link` says, and is asking its peer why.
    /// Tells whether the [`noteworthy`](Self::noteworthy) waits have changed.
    pub fn note(
        &mut self,
        (link, host): (WaitEdge, &str),
        (key, issuer): (Key, Thread),
        (waited, now): (Duration, Duration),
        out: &mut Outbox,
    ) -> bool {
        let id = (link.waiter, link.number);
        let threads = Threads { issuer, blocked: (!IS_BACKGROUND.get()).then(Thread::current) };
        let known = self.entries.remove(&link.number).filter(|entry| entry.wait.link == link);
        let new = || Entry { wait: Wait::new(link, host), key, threads, since: None };
        let entry = self.entries.entry(id.1).or_insert(known.unwrap_or_else(new));
        entry.threads = threads;
        entry.wait.note_question(waited, out);
        if waited < NOTEWORTHY {
            return false;
        }
        ALL.lock().insert(id, (threads, entry.wait.blame()));
        let is_new = entry.since.is_none();
        entry.since.get_or_insert(now.saturating_sub(waited));
        is_new
    }

    /// Tells whether the [`noteworthy`](Self::noteworthy) waits have changed.
    pub fn end(&mut self, number: u64) -> bool {
        let entry = self.entries.remove(&number).filter(|entry| entry.since.is_some());
        entry.inspect(|entry| drop(ALL.lock().remove(&(entry.wait.link.waiter, number)))).is_some()
    }

    /// Each with the time at which it began.
    pub fn noteworthy(&self) -> impl Iterator<Item = (&WaitEdge, Duration)> {
        self.lasting().map(|(wait, _, since)| (&wait.link, since))
    }

    /// The [`noteworthy`](Self::noteworthy) ones, each with the context of its call.
    pub fn lasting(&self) -> impl Iterator<Item = (&Wait, u64, Duration)> {
        self.entries.values().filter_map(|it| Some((&it.wait, it.key.context, it.since?)))
    }

    /// The wait that keeps this rank from its part in `call`, whose group may have queued calls.
    /// One in the background that is not in its way, such as an early receive, does not count.
    /// Work that is queued on a GPU waits for no host.
    pub fn holding_up(&mut self, call: Key, has_queued: bool) -> Option<&mut Wait> {
        let series = |key: Key| (key.context, key.lane, key.sequence & PAIRWISE);
        let is_in_series = |entry: &Entry| series(entry.key) == series(call);
        let is_in_the_way = |entry: &&mut Entry| match call.step {
            ON_GPU_STREAM => matches!(entry.key.step, ON_GPU_STREAM),
            _ => is_in_series(entry) || has_queued || entry.threads.blocked.is_some(),
        };
        let entries = self.entries.values_mut().filter(is_in_the_way);
        let nearest =
            entries.min_by_key(|entry| (!is_in_series(entry), entry.threads.blocked.is_none()));
        nearest.map(|entry| &mut entry.wait)
    }

    /// As [`holding_up`](Self::holding_up), among the waits of jobs other than `job`.
    pub fn elsewhere(&self, job: u64, has_queued: bool) -> Option<Blame> {
        let is_in_the_way = |Threads { issuer, blocked }| {
            blocked == Some(self.caller) || has_queued && issuer == self.caller
        };
        let all = ALL.lock();
        let mut others = all.iter().filter(|((waiter, _), _)| waiter.job != job);
        others
            .find(|(_, (threads, _))| is_in_the_way(*threads))
            .map(|(_, (_, blame))| blame.clone())
    }
}
