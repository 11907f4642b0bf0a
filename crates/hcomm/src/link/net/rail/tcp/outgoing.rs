//! The connection that this rank dials on one path, and writes.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use super::Dialling;
use super::incoming::Incoming;
use super::opening::{Failure, Opening};
use super::path_state::{End, LASTING, PathState};
use super::sender::Sender;
use crate::error::{Result, failed_to};
use crate::link::net::channel::{Channel, Shared};
use crate::link::net::paths::Path;
use crate::secure::{CloseReason, Credential, Session};
use crate::sys::machine::random;
use crate::sys::poller::Interest;
use crate::sys::tcp::Connection;

/// Linux waits ever longer for an answer, so a new dial finds a path's return sooner.
const DIAL_TIME: Duration = Duration::from_secs(2);
/// How often to look whether the peer's kernel answers, while that is asked of it.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// Every IP network carries a segment of this size.
const SMALL_SEGMENT: u32 = 536;

enum Stage {
    Waiting,
    Dialling(Box<Opening>),
    /// The peer's kernel has accepted it. Its process may be stopped, for any time.
    Connected(Box<Opening>),
    Open(Box<Sender>),
}

pub(super) struct Outgoing {
    pub path: Path,
    pub stream: usize,
    /// The usual one, and the one for after a final reset.
    credentials: [Credential; 2],
    pub state: PathState,
    stage: Stage,
    /// When the stage began, and how many frames the peer had acknowledged by then.
    since: (Instant, u64),
    /// When to dial, to give a dial up, or to look.
    pub due: Option<Instant>,
    was_unanswered: bool,
    /// Where in its stream it has been found stuck, and since when.
    stuck: Option<(u64, Instant)>,
    has_small_packets: bool,
    /// Whether the user's settings forbid using it again.
    pub is_forbidden: bool,
    /// What the poller would report of it.
    pub watched: Option<Interest>,
}

impl Outgoing {
    pub fn new(path: Path, stream: usize, credentials: [Credential; 2], state: PathState) -> Self {
        Self {
            path,
            stream,
            credentials,
            since: (state.heard_at, 0),
            due: Some(state.heard_at),
            state,
            stage: Stage::Waiting,
            was_unanswered: false,
            stuck: None,
            has_small_packets: false,
            is_forbidden: false,
            watched: None,
        }
    }

    pub fn connection(&self) -> Option<&Connection> {
        match &self.stage {
            Stage::Waiting => None,
            Stage::Dialling(opening) | Stage::Connected(opening) => Some(&opening.connection),
            Stage::Open(sender) => Some(&sender.connection),
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open(_))
    }

    /// Whether the peer's kernel holds the other end.
    pub fn is_connected(&self) -> bool {
        matches!(self.stage, Stage::Connected(_) | Stage::Open(_))
    }

    pub fn leads_to(&self, incoming: &Incoming) -> bool {
        incoming.from == Some(self.path.remote.ip())
    }

    /// Whether its bytes go unanswered for now.
    pub fn is_obstructed(&self) -> bool {
        let answers = self.connection().filter(|_| self.is_open()).and_then(Connection::answers);
        answers.is_some_and(|it| it.unacknowledged > 0 && (it.is_awaited || it.stuck_at.is_some()))
    }

    /// Whether it has frames to write.
    #[inline]
    pub fn has_output(&self, channel: &Channel) -> bool {
        matches!(&self.stage, Stage::Open(it) if channel.has_output(self.stream) || it.has_output())
    }

    /// What the poller is to report. Nothing but an end is ever read once it is open.
    pub fn interest(&self, channel: &Channel) -> Interest {
        let needs_room = match &self.stage {
            Stage::Dialling(_) => true,
            Stage::Connected(opening) => opening.has_output() && !self.is_held(Instant::now()),
            _ => self.has_output(channel),
        };
        if needs_room { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE }
    }

    /// Fails only for a lack of descriptors or the like.
    pub fn dial(&mut self, now: Instant, with: &Dialling) -> Result<()> {
        let Path { local, remote, .. } = self.path;
        let connection = Connection::new(remote).map_err(failed_to("open a TCP connection"))?;
        self.has_small_packets = self.state.needs_small_packets();
        let started = connection.keep_alive(with.silence).and_then(|()| {
            connection.connect(local, remote, self.has_small_packets.then_some(SMALL_SEGMENT))
        });
        let encrypts = with.encrypts && connection.leaves_machine(remote.ip());
        let credential = self.credentials[usize::from(self.state.is_reset_for_good())];
        let session = Session::dialling(credential, random()?, encrypts);
        self.stage = Stage::Dialling(Box::new(Opening::new(connection, session)));
        (self.since.0, self.due) = (now, Some(now + DIAL_TIME));
        started.unwrap_or_else(|error| self.fail(self.end_for(&error), now, with));
        Ok(())
    }

    /// Writes what the kernel has room for. Tells whether it has come to be [due](Self::due).
    #[inline]
    pub fn send(&mut self, channel: &mut Channel, shared: &mut Shared, with: &Dialling) -> bool {
        let Stage::Open(sender) = &mut self.stage else { return false };
        match sender.send(channel, self.stream, shared) {
            Ok(()) if self.due.is_some() => return false,
            Ok(()) => self.due = Some(Instant::now() + LOOK_INTERVAL),
            Err(error) => self.end(self.end_for(&error), Instant::now(), channel, with),
        }
        true
    }

    /// Takes the poller's report.
    pub fn service(&mut self, now: Instant, channel: &mut Channel, with: &Dialling) {
        self.watched = None;
        if let Some(due) = self.due.filter(|&due| !self.is_connected() && now - due > LASTING) {
            // Time in which this process did not run counts toward no limit.
            (self.state.heard_at, self.due) =
                (now.min(self.state.heard_at + (now - due)), Some(now));
        }
        let is_held = self.is_held(now);
        self.stage = match std::mem::replace(&mut self.stage, Stage::Waiting) {
            Stage::Dialling(opening) if opening.connection.peer().is_some() => {
                opening.connection.keep_icmp_errors(self.path.remote, false);
                (self.since.0, self.due) = (now, Some(now + LOOK_INTERVAL));
                Stage::Connected(opening)
            }
            stage => stage,
        };
        let advanced = match &mut self.stage {
            Stage::Connected(opening) if !is_held => opening.advance(),
            _ => (self.connection().and_then(Connection::end))
                .map_or(Ok(false), |it| Err(Failure::Io(it))),
        };
        match advanced {
            Ok(false) => {}
            Ok(true) => self.open(now, channel),
            Err(Failure::Io(error)) => self.end(self.end_for(&error), now, channel, with),
            Err(Failure::Stranger(CloseReason::GivenUp)) => self.fail(End::GivenUp, now, with),
            Err(Failure::Stranger(why)) => self.fail(End::Stranger(why.to_string()), now, with),
        }
    }

    /// Does what has fallen due.
    pub fn keep_time(&mut self, now: Instant, channel: &mut Channel, with: &Dialling) {
        // A connection may have been made while this process was stopped.
        if self.due.is_some_and(|due| due <= now) && !self.is_open() {
            self.service(now, channel, with);
        }
        if self.due.take_if(|due| *due <= now).is_none() {
            return;
        }
        match &self.stage {
            Stage::Waiting => self.dial(now, with).unwrap_or_else(|error| {
                self.fail(End::Silent(error.to_string()), now, with);
            }),
            Stage::Dialling(_) => self.fail(End::Silent("no answer".into()), now, with),
            _ => self.look(now, channel, with),
        }
    }

    /// Ends a connection that is not asked anything, if it has long been silent. One whose peer has
    /// no room is neither probed nor kept alive for minutes.
    pub fn suspect(&mut self, now: Instant, channel: &mut Channel, with: &Dialling) {
        let answers = self.connection().filter(|_| self.is_open()).and_then(Connection::answers);
        if answers.is_some_and(|it| it.unacknowledged > 0 && it.silent_for >= with.silence) {
            self.end(End::Silent("no answer".into()), now, channel, with);
        }
    }

    /// Closes the connection, and throws away what the kernel has yet to send on it.
    pub fn close(&mut self, with: &Dialling) {
        if let Some(connection) = self.connection() {
            connection.reset_on_close();
            with.poller.forget(connection);
        }
        (self.stage, self.due, self.watched) = (Stage::Waiting, None, None);
        (self.was_unanswered, self.stuck) = (false, None);
    }

    fn is_held(&self, now: Instant) -> bool {
        self.state.held_until().is_some_and(|until| now < until)
    }

    fn open(&mut self, now: Instant, channel: &mut Channel) {
        let Stage::Connected(opening) = std::mem::replace(&mut self.stage, Stage::Waiting) else {
            return;
        };
        let (connection, ciphers) = opening.finish();
        self.stage = Stage::Open(Box::new(Sender::new(connection, ciphers.map(|it| it.sending))));
        let is_first = !self.state.has_opened;
        if is_first || now - self.since.0 >= LASTING {
            self.state.note_life(now);
        }
        (self.since, self.due) = ((now, channel.acknowledged()), None);
        self.is_forbidden = !self.state.note_opening();
        if !is_first {
            // The answer shows that the path works again.
            channel.ask_for_ack();
        }
        if !self.is_forbidden {
            channel.open_stream(self.stream);
        }
    }

    /// Linux would go on sending for a quarter of an hour. Its `TCP_USER_TIMEOUT` is no help, since
    /// that also ends a connection whose peer is only stopped.
    fn look(&mut self, now: Instant, channel: &mut Channel, with: &Dialling) {
        let Some(answers) = self.connection().and_then(Connection::answers) else { return };
        // Where only large packets are lost, probes are still answered.
        let stuck = self.stuck.filter(|it| Some(it.0) == answers.stuck_at);
        self.stuck = stuck.or(answers.stuck_at.map(|at| (at, now)));
        let stuck_for = stuck.map(|(_, since)| now - since);
        let silent_for = stuck_for.max(answers.is_awaited.then_some(answers.silent_for));
        // Twice, since a packet may just have been sent.
        if std::mem::replace(&mut self.was_unanswered, silent_for.is_some())
            && let Some(silent_for) = silent_for.filter(|&it| it >= with.silence)
        {
            let is_choked = self.is_open()
                && self.state.follows_silence
                && now - self.since.0 < silent_for + LASTING
                && answers.unacknowledged > SMALL_SEGMENT as usize;
            let end = if is_choked { End::Choked } else { End::Silent("no answer".into()) };
            return self.end(end, now, channel, with);
        }
        if answers.unacknowledged > 0 || !self.is_open() {
            self.due = Some(now + LOOK_INTERVAL);
        }
    }

    #[cold]
    fn end(&mut self, end: End, now: Instant, channel: &mut Channel, with: &Dialling) {
        let is_fruitless = end == End::Choked && self.has_small_packets;
        let has_carried = self.is_open() && channel.acknowledged() > self.since.1;
        if self.is_connected() && (has_carried || now - self.since.0 >= LASTING) && !is_fruitless {
            let answers =
                self.connection().and_then(Connection::answers).filter(|_| end != End::Reset);
            let silent_for =
                answers.map_or(Duration::ZERO, |it| it.silent_for.min(with.silence + LASTING));
            self.state.note_life(now.checked_sub(silent_for).unwrap_or(now));
        }
        if !self.is_open() {
            return self.fail(end, now, with);
        }
        channel.close_stream(self.stream);
        self.close(with);
        self.due = Some(self.state.note_break(end, now));
    }

    fn fail(&mut self, end: End, now: Instant, with: &Dialling) {
        self.close(with);
        self.due = Some(self.state.note_failure(end, now));
    }

    fn end_for(&self, error: &io::Error) -> End {
        use ErrorKind::*;
        match error.kind() {
            ConnectionRefused if self.connection().is_some_and(Connection::has_icmp_error) => {
                End::Rejected
            }
            ConnectionRefused => End::Refused,
            UnexpectedEof | BrokenPipe | ConnectionReset | ConnectionAborted | NotConnected => {
                End::Reset
            }
            TimedOut => End::Silent("no answer".into()),
            _ => End::Silent(error.to_string()),
        }
    }
}
