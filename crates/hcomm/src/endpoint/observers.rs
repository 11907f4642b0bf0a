//! A rank's side of the connections of observers, such as `hccl status`.
//!
//! An observer goes through the links' handshake, with a secret that is good for nothing else. It
//! then asks once, and reads answers until it has enough.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Endpoint;
use crate::link::net::rail::tcp::Opening;
use crate::secure::{Credential, Input, Session, observer_credential};
use crate::sys::process;
use crate::sys::socket::Address;
use crate::sys::tcp::Connection;

/// How long an observer may stay, and how many may at once.
const LONGEST_STAY: Duration = Duration::from_secs(3);
const MOST_OBSERVERS: usize = 16;

/// Observers are few and brief, so their sockets are looked at this often instead of being watched.
pub(super) const LOOK_EVERY: Duration = Duration::from_millis(2);

/// How many ranks on other servers a [`Contact`] names.
const REMOTE_RANKS: usize = 8;

/// All that an observer needs to reach a job through one rank. It holds a secret.
#[derive(Clone, Serialize, Deserialize)]
pub struct Contact {
    pub(super) credential: Credential,
    /// The network namespace in which the addresses hold.
    pub(super) namespace: u64,
    pub(super) local: Address,
    /// For when no rank on this server answers.
    pub(super) remote: Vec<SocketAddr>,
}

/// Either end of an observer's connection.
pub(super) struct Conversation {
    pub connection: Connection,
    pub session: Session,
}

impl Conversation {
    /// Reads and writes what it can, and gives the next message. It is `None` once it has ended.
    pub fn advance<M: DeserializeOwned>(&mut self) -> Option<Option<M>> {
        let mut chunk = [0; 16 << 10];
        loop {
            match self.session.receive().ok()? {
                Some(Input::Message(message)) => return Some(Some(message)),
                Some(_) => continue,
                None => self.write()?,
            }
            match self.connection.read(&[(&mut chunk[..]).into()]).ok()? {
                0 => return Some(None),
                count => self.session.input.extend(&chunk[..count]),
            }
        }
    }

    fn write(&mut self) -> Option<()> {
        let output = &mut self.session.output;
        if !output.is_empty() {
            let written = self.connection.write(&[output[..].into()]).ok()?;
            output.drain(..written);
        }
        Some(())
    }
}

struct Observer {
    number: u64,
    conversation: Conversation,
    until: Instant,
    has_asked: bool,
}

/// Those that have proved the secret.
pub(super) struct Observers {
    present: Vec<Observer>,
    admitted: u64,
    namespace: u64,
}

impl Observers {
    pub fn new() -> Self {
        Self { present: Vec::new(), admitted: 0, namespace: process::namespace("net") }
    }

    pub fn admit(&mut self, Opening { connection, session, .. }: Opening) {
        if self.present.len() < MOST_OBSERVERS {
            self.admitted += 1;
            self.present.push(Observer {
                number: self.admitted,
                conversation: Conversation { connection, session },
                until: Instant::now() + LONGEST_STAY,
                has_asked: false,
            });
        }
    }

    pub fn due(&self, now: Instant) -> Option<Instant> {
        self.present.first().map(|_| now + LOOK_EVERY)
    }
}

impl Endpoint {
    /// How an observer on this server reaches the job.
    pub fn contact(&self) -> Contact {
        let (rank, ranks) = (self.network.rank, self.links.len());
        // Each rank of a server names others, and spreads them over the job.
        let others = (1..ranks).map(|hops| (rank + hops) % ranks);
        let remote = Vec::from_iter(others.filter(|&other| self.is_remote(other)));
        let chosen = remote.iter().step_by(remote.len().div_ceil(REMOTE_RANKS).max(1));
        Contact {
            credential: observer_credential(&self.roster.secret),
            namespace: self.observers.namespace,
            local: self.local.addresses[rank],
            remote: chosen.map(|&other| self.network.paths.main(other)).collect(),
        }
    }

    /// Writes to the observers, and returns the numbers of those that have just asked. Call it
    /// before [`keep_time`](Self::keep_time).
    pub fn serve_observers(&mut self) -> Vec<u64> {
        let mut asking = Vec::new();
        self.observers.present.retain_mut(|observer| {
            let Some(question) = observer.conversation.advance::<()>() else { return false };
            if question.is_some() && !std::mem::replace(&mut observer.has_asked, true) {
                asking.push(observer.number);
            }
            Instant::now() < observer.until
        });
        asking
    }

    /// Queues a message for the observer of this `number`, unless it has left.
    pub fn answer_observer(&mut self, number: u64, message: &impl Serialize) {
        if let Some(observer) = self.observers.present.iter_mut().find(|it| it.number == number) {
            observer.conversation.session.send(message);
        }
    }
}
