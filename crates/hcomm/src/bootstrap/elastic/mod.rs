//! How a process finds a job that is already running.
//!
//! One member, the *keeper*, has a [`WaitingList`], at which newcomers [`apply`] and wait for a
//! [`Ticket`](super::Ticket) to a new bootstrap. A root info leads to that list.
//!
//! A process that has only a launcher's variables begins the job's first bootstrap, like any rank.
//! The keeper ends that with the list's root info: it listens at the [`JobAddress`] in place of a
//! root, or dials the root that such a process has started there.
//!
//! Connections may be in clear. So a root info's secret travels masked by that of its connection.

mod applicant;
mod list;
mod redirect;

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

pub use applicant::apply;
pub use list::WaitingList;

use super::handle::Role;
use super::root_server::RootServer;
use super::{Handle, KeyUse, Terms, Whereabouts};
use crate::error::{Result, failed_to};
use crate::secure::Credential;
use crate::sys::stream::Waker;

/// How often a newcomer and the keeper show each other that they still run.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// After how long without that either gives the other up.
const SILENCE: Duration = Duration::from_secs(5);

/// Where a launcher's variables say that an elastic job is, for as long as it runs.
#[derive(Clone)]
pub struct JobAddress {
    pub(super) key: Credential,
    /// If the job may span servers.
    pub(super) root: Option<RootServer>,
    /// Whether this process is on that server.
    pub is_here: bool,
    pub(super) key_use: KeyUse,
    pub(super) super_pod: Option<String>,
    pub(super) backup: Option<IpAddr>,
    pub(super) whereabouts: Option<Arc<Whereabouts>>,
}

impl JobAddress {
    /// The handle for the job's first bootstrap. Any rank on the root's server may start the root,
    /// since rank 0 may be lost for good.
    pub fn handle(&self, terms: &mut Terms) -> Result<Handle> {
        self.describe(terms);
        let role = if self.is_here { Role::RootIfFirst } else { Role::Peer };
        Handle::agreed(self.key, self.root.clone(), role, terms)
    }

    /// Adds what the launcher says of this rank.
    pub fn describe(&self, terms: &mut Terms) {
        terms.pod = self.super_pod.clone().or(terms.pod.take());
        (terms.backup, terms.key) = (self.backup, self.key_use.clone());
        terms.whereabouts = self.whereabouts.clone();
    }

    /// Whether ranks may come from other servers.
    pub fn spans_servers(&self) -> bool {
        self.root.is_some()
    }
}

/// A thread that runs a state machine until this is dropped.
struct Service {
    control: Arc<Control>,
    thread: Option<JoinHandle<()>>,
}

struct Control {
    waker: Arc<Waker>,
    is_stopped: AtomicBool,
}

impl Control {
    fn is_stopped(&self) -> bool {
        self.is_stopped.load(Ordering::Acquire)
    }
}

impl Service {
    fn start(name: &str, serve: impl FnOnce(&Control) + Send + 'static) -> Result<Self> {
        let waker = Arc::new(Waker::new().map_err(failed_to("listen for newcomers"))?);
        let control = Arc::new(Control { waker, is_stopped: AtomicBool::new(false) });
        let own = control.clone();
        let thread = thread::Builder::new().name(name.into()).spawn(move || serve(&own));
        Ok(Self { control, thread: Some(thread.map_err(failed_to("start a thread"))?) })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.control.is_stopped.store(true, Ordering::Release);
        self.control.waker.wake();
        self.thread.take().map(JoinHandle::join);
    }
}
