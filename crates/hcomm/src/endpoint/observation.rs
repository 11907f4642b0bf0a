//! An observer's side of its connection to a job. It blocks, but never past its deadline.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use super::observers::{Contact, Conversation, LOOK_EVERY};
use crate::link::Packet;
use crate::secure::{Credential, Session};
use crate::sys::machine::random;
use crate::sys::process;
use crate::sys::socket::{Address, Attempt, Socket};
use crate::sys::tcp::Connection;

/// Ranks on this server are dialled in turn, with this gap, and then all those on others at once.
const DIAL_GAP: Duration = Duration::from_millis(50);
const MOST_LOCAL: usize = 3;
const MOST_REMOTE: usize = 16;

/// A question to one rank of a job.
pub struct Observation {
    conversation: Conversation,
    deadline: Instant,
}

impl Contact {
    /// Whether this thread is in the rank's network namespace. Elsewhere the same addresses may be
    /// somebody else's, so they are not dialled.
    pub fn is_in_reach(&self) -> bool {
        self.namespace == process::namespace("net")
    }
}

impl Observation {
    /// Asks the first rank that proves the secret. Each of the job's `contacts` comes with whether
    /// its own rank is running.
    pub fn begin(contacts: &[(&Contact, bool)], deadline: Instant) -> Option<Self> {
        let contacts = Vec::from_iter(contacts.iter().filter(|(it, _)| it.is_in_reach()));
        let credential = contacts.first()?.0.credential;
        let running = contacts.iter().filter(|(_, is_running)| *is_running);
        let mut local = running.map(|(it, _)| it.local).take(MOST_LOCAL);
        let mut remote = Vec::new();
        for &address in contacts.iter().flat_map(|(it, _)| &it.remote) {
            if remote.len() < MOST_REMOTE && !remote.contains(&address) {
                remote.push(address);
            }
        }
        let (mut dialled, mut next_dial) = (Vec::<Conversation>::new(), Instant::now());
        while Instant::now() < deadline {
            if dialled.is_empty() || Instant::now() >= next_dial {
                let connections = match local.next() {
                    Some(address) => vec![dial_local(address)],
                    None if dialled.is_empty() && remote.is_empty() => return None,
                    None => remote.drain(..).map(dial_remote).collect(),
                };
                dialled.extend(connections.into_iter().filter_map(|it| greet(it?, credential)));
                next_dial = Instant::now() + DIAL_GAP;
            }
            dialled.retain_mut(|it| it.advance::<()>().is_some());
            if let Some(index) = dialled.iter().position(|it| it.session.is_open()) {
                let mut conversation = dialled.swap_remove(index);
                conversation.session.send(&());
                return Some(Self { conversation, deadline });
            }
            thread::sleep(LOOK_EVERY);
        }
        None
    }

    /// The next answer. It is `None` at the deadline, or once the rank has hung up.
    pub fn receive<M: DeserializeOwned>(&mut self) -> Option<M> {
        while Instant::now() < self.deadline {
            match self.conversation.advance()? {
                Some(message) => return Some(message),
                None => thread::sleep(LOOK_EVERY),
            }
        }
        None
    }
}

fn dial_local(address: Address) -> Option<Connection> {
    let Attempt::Done(socket) = Socket::connect(address).ok()? else { return None };
    let (ours, theirs) = Connection::pair().ok()?;
    socket.send(&Packet::Observer, &[theirs.as_fd()]).ok().map(|_| ours)
}

fn dial_remote(address: SocketAddr) -> Option<Connection> {
    let connection = Connection::new(address).ok()?;
    connection.connect(None, address, None).ok().map(|()| connection)
}

fn greet(connection: Connection, credential: Credential) -> Option<Conversation> {
    Some(Conversation { connection, session: Session::dialling(credential, random().ok()?, true) })
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::Endpoint;
    use crate::bootstrap::{Handle, Terms};

    /// What an observer hears from a rank that answers 7, and whether that rank heard a question.
    fn ask(rank: &mut Endpoint, contact: &Contact, is_local: bool) -> (Option<u8>, bool) {
        let deadline = Instant::now() + Duration::from_secs(60);
        thread::scope(|scope| {
            let observer =
                scope.spawn(|| Observation::begin(&[(contact, is_local)], deadline)?.receive());
            let mut was_asked = false;
            while !observer.is_finished() {
                rank.service(&rank.poller().wait(Some(LOOK_EVERY)), &mut Vec::new()).unwrap();
                for number in rank.serve_observers() {
                    was_asked = true;
                    rank.answer_observer(number, &7_u8);
                }
            }
            (observer.join().unwrap(), was_asked)
        })
    }

    #[test]
    fn only_an_observer_with_the_secret_is_answered_on_either_socket() {
        let handle = Handle::start_root(Duration::MAX, None, "").unwrap();
        let join = |rank| {
            let terms = Terms { rank, ranks: 2, timeout: Duration::MAX, ..Terms::default() };
            Endpoint::join(&handle, &Terms { only_tcp: true, ..terms }).unwrap()
        };
        let mut ranks = thread::scope(|scope| {
            let second = scope.spawn(|| join(1));
            [join(0), second.join().unwrap()]
        });
        let right = ranks[0].contact();
        let Credential { name, secret } = right.credential;
        let with =
            |name, secret| Contact { credential: Credential { name, secret }, ..right.clone() };
        assert_ne!(secret, ranks[0].roster.secret);
        for (rank, is_local) in ranks.iter_mut().zip([true, false]) {
            let remote = if is_local { Vec::new() } else { right.remote.clone() };
            let mut ask = |it| ask(rank, &Contact { remote: remote.clone(), ..it }, is_local);
            assert_eq!(ask(with(name, [1; 32])), (None, false));
            assert_eq!(ask(with([1; 16], secret)), (None, false));
            assert_eq!(ask(Contact { namespace: 1, ..right.clone() }), (None, false));
            assert_eq!(ask(right.clone()), (Some(7), true));
        }
    }
}
