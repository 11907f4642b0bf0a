//! The one place where a rank sleeps.
//!
//! `mio` owns the queue and waits on it. It registers only edge-triggered sources, so the
//! level-triggered and one-shot ones are added to its queue directly: to imitate those modes would
//! cost a system call for each report. The `polling` crate has them, but makes up to four more
//! calls in each wait, and hides descriptors that a forked child must close.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Mutex;
use std::time::Duration;

pub(crate) use mio::Interest;
use mio::unix::SourceFd;
use mio::{Events, Poll, Token};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};

use super::fork::Descriptor;
use super::lock;
use crate::error::{Result, failed_to};

const WAKER: Token = Token(usize::MAX);

/// Watches descriptors, and can be woken by this process's other threads.
pub struct Poller {
    queue: Mutex<Descriptor<Queue>>,
    /// The queue's descriptor, for use while another thread waits.
    epoll: RawFd,
    /// Not `mio`'s, which hides its descriptor too. Each write is an edge, so it is never read.
    waker: Descriptor,
}

struct Queue(Poll, Events);

impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.registry().as_fd()
    }
}

impl Poller {
    pub(crate) fn new() -> Result<Self> {
        let open = || {
            let queue = Descriptor::from(Queue(Poll::new()?, Events::with_capacity(64)));
            let waker = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            let source = &mut SourceFd(&waker.as_raw_fd());
            queue.0.registry().register(source, WAKER, Interest::READABLE)?;
            Ok(Self { epoll: queue.0.as_raw_fd(), queue: Mutex::new(queue), waker: waker.into() })
        };
        open().map_err(failed_to::<std::io::Error>("create a poller"))
    }

    fn epoll(&self) -> BorrowedFd<'_> {
        // SAFETY: `self.queue` owns this descriptor, and no method replaces the queue.
        unsafe { BorrowedFd::borrow_raw(self.epoll) }
    }

    /// Reports `token` for as long as `source` is readable or closed.
    pub(crate) fn watch(&self, source: impl AsFd, token: u64) -> Result<()> {
        epoll::add(self.epoll(), source, EventData::new_u64(token), EventFlags::IN)
            .map_err(failed_to("watch a socket"))
    }

    /// Reports `token` once, when `source` is ready in one of these ways or has failed.
    pub(crate) fn watch_once(&self, source: impl AsFd, token: u64, ways: Interest) -> Result<()> {
        let (token, mut flags) = (EventData::new_u64(token), EventFlags::ONESHOT);
        flags.set(EventFlags::IN, ways.is_readable());
        flags.set(EventFlags::OUT, ways.is_writable());
        match epoll::modify(self.epoll(), &source, token, flags) {
            Err(rustix::io::Errno::NOENT) => epoll::add(self.epoll(), source, token, flags),
            other => other,
        }
        .map_err(failed_to("watch a socket"))
    }

    /// Closing alone is not enough while a child holds a copy of the descriptor.
    pub(crate) fn forget(&self, source: impl AsFd) {
        // It fails only for a descriptor that was not watched.
        let _ = epoll::delete(self.epoll(), source);
    }

    /// Ends the current or the next [`wait`](Self::wait).
    pub fn wake(&self) {
        // It fails only once the counter has reached 2^64.
        let _ = rustix::io::write(&self.waker, &1_u64.to_ne_bytes());
    }

    /// Sleeps until something is ready or a signal arrives, for at most `timeout`. One thread
    /// waits at a time.
    pub fn wait(&self, timeout: Option<Duration>) -> Ready {
        let Queue(poll, events) = &mut **lock(&self.queue);
        let mut ready = Ready::default();
        for event in poll.poll(events, timeout).map(|()| events.iter()).into_iter().flatten() {
            match event.token() {
                WAKER => ready.woken = true,
                Token(token) => ready.tokens.push(token as u64),
            }
        }
        ready
    }
}

/// What a [`Poller`] found.
#[derive(Default)]
pub struct Ready {
    woken: bool,
    pub(crate) tokens: Vec<u64>,
}

impl Ready {
    /// Whether nothing happened.
    pub fn is_empty(&self) -> bool {
        !self.woken && self.tokens.is_empty()
    }
}

#[test]
fn wakes_and_one_shots_are_reported_once_and_levels_until_forgotten() {
    let (poller, (reader, writer)) = (Poller::new().unwrap(), std::io::pipe().unwrap());
    let look = || poller.wait(Some(Duration::ZERO));
    for _ in 0..2 {
        poller.wake();
        assert!(look().woken && look().is_empty());
        poller.watch_once(&writer, 1, Interest::WRITABLE).unwrap();
        assert!(look().tokens == [1] && look().is_empty());
    }
    poller.watch(&reader, 2).unwrap();
    rustix::io::write(&writer, b"x").unwrap();
    assert!(look().tokens == [2] && look().tokens == [2]);
    poller.forget(&reader);
    assert!(look().is_empty());
}
