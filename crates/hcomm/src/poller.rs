//! The one place where a rank sleeps.

use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{EventfdFlags, Timespec, epoll, eventfd};

use crate::error::{Result, failed_to};
use crate::fork::Descriptor;

const BELL: u64 = u64::MAX;

/// Watches descriptors, and a bell that this process's other threads can ring.
pub struct Poller {
    epoll: Descriptor,
    bell: Descriptor,
}

impl Poller {
    pub(crate) fn new() -> Result<Self> {
        let failed = failed_to("create a poller");
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(&failed)?;
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(&failed)?;
        let poller = Self { epoll: epoll.into(), bell: bell.into() };
        poller.watch(&poller.bell, BELL)?;
        Ok(poller)
    }

    /// Reports `token` for as long as `source` is readable or closed.
    pub(crate) fn watch(&self, source: impl AsFd, token: u64) -> Result<()> {
        epoll::add(&self.epoll, source, epoll::EventData::new_u64(token), epoll::EventFlags::IN)
            .map_err(failed_to("watch a socket"))
    }

    /// Reports `token` once, when `source` is ready in one of these ways or has failed.
    pub(crate) fn watch_once(
        &self,
        source: impl AsFd,
        token: u64,
        ways: epoll::EventFlags,
    ) -> Result<()> {
        let (token, flags) = (epoll::EventData::new_u64(token), ways | epoll::EventFlags::ONESHOT);
        match epoll::modify(&self.epoll, &source, token, flags) {
            Err(rustix::io::Errno::NOENT) => epoll::add(&self.epoll, source, token, flags),
            other => other,
        }
        .map_err(failed_to("watch a socket"))
    }

    /// Closing alone is not enough while a child holds a copy of the descriptor.
    pub(crate) fn forget(&self, source: impl AsFd) {
        // It fails only for a descriptor that was not watched.
        let _ = epoll::delete(&self.epoll, source);
    }

    /// Ends the current or the next [`wait`](Self::wait).
    pub fn wake(&self) {
        // It fails only if the bell is already ringing.
        let _ = rustix::io::write(&self.bell, &1_u64.to_ne_bytes());
    }

    /// Sleeps until something is ready or a signal arrives, for at most `timeout`.
    pub fn wait(&self, timeout: Option<Duration>) -> Ready {
        // Older kernels take at most 24 days.
        let timeout = timeout.map(|timeout| timeout.min(Duration::from_secs(3600)));
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut space = [MaybeUninit::uninit(); 64];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut space, timeout.as_ref()) else {
            return Ready::default();
        };
        let mut ready = Ready::default();
        for event in events {
            match event.data.u64() {
                BELL => ready.woken = rustix::io::read(&self.bell, &mut [0; 8]).is_ok(),
                token => ready.tokens.push(token),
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
