//! The thread that holds a meeting.

use std::collections::HashMap;
use std::thread;
use std::time::{Duration, Instant};

use super::meeting::Meeting;
use super::{Application, MAX_PACKET, MAX_RANKS, PROTOCOL, Refusal, Roster, Secret};
use crate::error::{Result, failed_to};
use crate::poller::Poller;
use crate::socket::{Attempt, Listener, Socket, random};

const LISTENER: u64 = 0;

struct Guest {
    socket: Socket,
    /// Its rank and process, once it has applied.
    identity: Option<(usize, u32)>,
}

struct Host {
    poller: Poller,
    secret: Secret,
    meeting: Meeting,
    start: Instant,
    guests: HashMap<u64, Guest>,
    guests_seen: u64,
    buffer: Vec<u8>,
}

/// Holds one meeting at `listener`, on a thread that ends with it.
pub(super) fn start(listener: Listener, secret: Secret, timeout: Duration) -> Result<()> {
    let poller = Poller::new()?;
    poller.watch(&listener, LISTENER)?;
    let host = Host {
        poller,
        secret,
        meeting: Meeting::new(random()?, timeout),
        start: Instant::now(),
        guests: HashMap::new(),
        guests_seen: 0,
        buffer: vec![0; MAX_PACKET],
    };
    let builder = thread::Builder::new().name("hccl-root".into());
    builder
        .spawn(move || host.run(listener))
        .map(drop)
        .map_err(failed_to("start the root's thread"))
}

impl Host {
    fn run(mut self, listener: Listener) {
        while let Some(left) = self.meeting.time_left(self.start.elapsed()) {
            self.tell_applicants();
            let ready = self.poller.wait(Some(left));
            let heard = ready.tokens.iter().try_for_each(|&token| match token {
                LISTENER => self.accept(&listener),
                guest => self.hear(guest),
            });
            if let Err(error) = heard {
                self.meeting.refuse(Refusal::Host(error.to_string()));
                break;
            }
        }
        // First, so that a rank that has its answer finds the address free.
        drop(listener);
        self.tell_applicants();
    }

    fn accept(&mut self, listener: &Listener) -> Result<()> {
        while let Some(socket) = listener.accept()? {
            self.guests_seen += 1;
            self.poller.watch(&socket, self.guests_seen)?;
            self.guests.insert(self.guests_seen, Guest { socket, identity: None });
        }
        Ok(())
    }

    /// Takes a guest's application. Anything else from it, a close included, sends it away.
    fn hear(&mut self, token: u64) -> Result<()> {
        let Some(guest) = self.guests.get_mut(&token) else { return Ok(()) };
        match (guest.socket.receive::<(u16, Vec<u8>)>(&mut self.buffer)?, guest.identity) {
            (Attempt::Busy, _) => return Ok(()),
            (Attempt::Done(((PROTOCOL, bytes), _)), None) => {
                if let Ok(application) = postcard::from_bytes::<Application>(&bytes)
                    && application.secret == self.secret
                    && application.terms.rank < application.terms.ranks
                    && application.terms.ranks <= MAX_RANKS
                {
                    guest.identity = Some((application.terms.rank, application.process));
                    self.meeting.admit(application, self.start.elapsed());
                    return Ok(());
                }
            }
            (Attempt::Done(_), None) => {
                let refusal = Refusal::Protocol { theirs: PROTOCOL };
                guest.socket.send(&Err::<Roster, _>(refusal), &[])?;
            }
            (_, Some((rank, _))) => self.meeting.refuse(Refusal::Left { rank }),
            (Attempt::Closed, None) => {}
        }
        self.poller.forget(&guest.socket);
        self.guests.remove(&token);
        Ok(())
    }

    fn tell_applicants(&mut self) {
        let Some(verdict) = self.meeting.verdict() else { return };
        let mut told: Vec<_> =
            self.guests.extract_if(|_, guest| guest.identity.is_some()).collect();
        // This process's ranks come last: once they know, it may exit and take this thread along.
        let here = std::process::id();
        told.sort_by_key(|(_, guest)| guest.identity.is_some_and(|(_, process)| process == here));
        for (_, guest) in told {
            self.poller.forget(&guest.socket);
            // A rank that has gone meanwhile is found out by those that need it.
            let _ = guest.socket.send(verdict, &[]);
        }
    }
}
