//! The TCP rails, which every link between servers has. They also show the peer's exit.
//!
//! A connection carries one direction, and its sender dials it. The kernel throws away what a
//! process has yet to send if it exits with input unread, and a socket that only sends never has
//! any: so what has been written survives the sender's exit. Nor need two ranks that dial at once,
//! or heal at once, agree on anything.
//!
//! A connection that ends is dialled again, and the answer tells what has happened:
//!
//! | The dial | The peer |
//! |---|---|
//! | opens | is well |
//! | is accepted, and then nothing is said | is stopped, which it may be for any time |
//! | is refused, and the peer's own connections end | has exited |
//! | has no answer on any path | is cut off, and is lost after the link's timeout |

mod incoming;
mod opening;
mod outgoing;
mod path_state;
mod sender;

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::incoming::Incoming;
pub(crate) use self::opening::Opening;
use self::outgoing::Outgoing;
use self::path_state::{End, PathState};
use crate::error::{Result, failed_to};
use crate::link::net::channel::{Channel, Class, Shared, Sought};
use crate::link::net::paths::Paths;
use crate::link::net::{Network, Retry};
use crate::link::{Fault, token};
use crate::secure::link_credential;
use crate::sys::poller::{Interest, Poller};

/// A connection has broken when the peer's kernel has not answered for this long.
const SILENCE: Duration = Duration::from_secs(6);

/// The connections of a peer that refuses ours may only be slow to end. They get this long, ...
const GRACE: Duration = Duration::from_millis(400);
/// ... again and again while they bring this much in that time.
const STILL_FLOWING: u64 = 16 << 10;

/// Added to a path's number by a dial that follows a reset which may not heal. So the peer knows of
/// the reset before this rank reports it, and cannot blame the exit that may follow.
const AFTER_FINAL_RESET: u8 = 1 << 7;

/// What a link's connections are dialled with.
struct Dialling {
    poller: Arc<Poller>,
    encrypts: bool,
    silence: Duration,
}

/// How a link has ended.
pub(crate) enum Loss {
    Exit,
    Fault(Fault),
}

pub(crate) struct Tcp {
    peer: usize,
    with: Dialling,
    timeout: Duration,
    /// One for each path.
    outgoing: Vec<Outgoing>,
    /// The one that last brought a frame comes first.
    incoming: Vec<Incoming>,
    /// When to give up on a peer that refuses us, and how much had come when that was set.
    grace: Option<(Instant, u64)>,
    is_reset_by_peer: bool,
    warnings: Vec<String>,
}

impl Tcp {
    /// Starts connecting to the channel's peer on every path.
    pub fn dial(channel: &mut Channel, network: &Network) -> Result<Self> {
        let (peer, now, timeout) = (channel.peer, Instant::now(), network.healing.timeout);
        let retry = network.retry(peer);
        // Where a reset is final, so would be giving up a connection that TCP may yet save.
        let silence =
            if retry == Retry::Never { timeout / 5 * 4 } else { SILENCE.min(timeout / 2) };
        let with = Dialling { poller: network.poller.clone(), encrypts: network.encrypts, silence };
        let mut outgoing = Vec::new();
        for (index, path) in (0..).zip(network.paths.to(peer)) {
            let stream = channel.add_stream(Class::Tcp, path.speed);
            let credentials = [index, index | AFTER_FINAL_RESET]
                .map(|path| link_credential(&network.secret, network.rank, peer, path));
            outgoing.push(Outgoing::new(
                path,
                stream,
                credentials,
                PathState::new(retry, index == 0, now),
            ));
        }
        outgoing.iter_mut().try_for_each(|it| it.dial(now, &with))?;
        let (incoming, warnings) = Default::default();
        Ok(Self {
            peer,
            with,
            timeout,
            outgoing,
            incoming,
            grace: None,
            is_reset_by_peer: false,
            warnings,
        })
    }

    /// Tells the channel which paths are on standby.
    pub fn rank_paths(&self, channel: &mut Channel, paths: &Paths) {
        for Outgoing { path, stream, .. } in &self.outgoing {
            let class = if paths.is_standby(self.peer, path) { Class::Standby } else { Class::Tcp };
            channel.set_class(*stream, class);
        }
    }

    /// Takes a connection that has proved to be the peer's, in place of its last on that path.
    pub fn admit(&mut self, opening: Opening, path: u8) -> Result<()> {
        if path & AFTER_FINAL_RESET != 0 {
            self.is_reset_by_peer = true;
            return Ok(());
        }
        opening
            .connection
            .keep_alive(self.with.silence)
            .map_err(failed_to("set up a connection"))?;
        let replaced = self.incoming.extract_if(.., |it| it.path == path);
        replaced.for_each(|it| self.with.poller.forget(it.source.connection));
        self.incoming.insert(0, Incoming::new(opening, path));
        Ok(())
    }

    /// Whether the peer's kernel may not be getting what is written.
    pub fn is_obstructed(&self) -> bool {
        !self.shows_life() || self.outgoing.iter().any(Outgoing::is_obstructed)
    }

    #[inline]
    pub fn has_output(&self, channel: &Channel) -> bool {
        self.outgoing.iter().any(|it| it.has_output(channel))
    }

    /// Writes what the kernel has room for. Tells whether the [deadline](Self::deadline) has moved.
    #[inline]
    pub fn send(&mut self, channel: &mut Channel, shared: &mut Shared) -> bool {
        let mut is_due = false;
        for outgoing in &mut self.outgoing {
            is_due |= outgoing.has_output(channel) && outgoing.send(channel, shared, &self.with);
        }
        is_due
    }

    /// Gives the channel what has come, up to the `sought` message, and tells if there may be more.
    #[inline]
    pub fn receive(
        &mut self,
        channel: &mut Channel,
        sought: Option<&Sought<'_>>,
        shared: &mut Shared,
    ) -> Result<bool> {
        let mut may_have_more = false;
        for index in 0..self.incoming.len() {
            if index > 0 && sought.is_some_and(|sought| channel.has(sought)) {
                return Ok(true);
            }
            let (frames, has_more) = self.incoming[index].receive(channel, sought, shared)?;
            may_have_more |= has_more;
            if frames > 0 {
                self.incoming.swap(0, index);
            }
        }
        Ok(may_have_more)
    }

    /// Drops the incoming connections that have ended, and tells whether there were any.
    #[inline]
    pub fn drop_ended(&mut self, channel: &mut Channel) -> bool {
        let Some(index) = self.incoming.iter().position(|it| it.source.end.is_some()) else {
            return false;
        };
        let incoming = self.incoming.remove(index);
        match incoming.source.end.as_ref().map(|error| error.kind()) {
            Some(ErrorKind::InvalidData) => self.warnings.push(
                "has brought changed bytes, which were dropped; check the network for faults \
                 and intruders"
                    .into(),
            ),
            Some(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => {}
            _ => self
                .outgoing
                .iter_mut()
                .filter(|it| it.leads_to(&incoming))
                .for_each(|it| it.suspect(Instant::now(), channel, &self.with)),
        }
        self.with.poller.forget(incoming.source.connection);
        self.drop_ended(channel);
        true
    }

    /// Has TCP acknowledge the frames that have been read, in case the peer waits for that.
    pub fn acknowledge_now(&mut self) {
        self.incoming.iter_mut().for_each(Incoming::acknowledge_now);
    }

    /// Has the poller report, once, input, an end, and room where that is wanted. While the link
    /// `is_resting`, that is only for the connections that have yet to open.
    pub fn watch(&mut self, channel: &Channel, is_resting: bool) -> Result<()> {
        let Self { peer, with: Dialling { poller, .. }, .. } = self;
        for it in self.incoming.iter_mut().filter(|it| !it.is_watched && !is_resting) {
            let token = token::of_rail(token::INCOMING, it.path.into(), *peer);
            poller.watch_once(&it.source.connection, token, Interest::READABLE)?;
            it.is_watched = true;
        }
        for (index, it) in self.outgoing.iter_mut().enumerate() {
            let wanted = it.interest(channel);
            if let Some(connection) = it.connection().filter(|_| !(is_resting && it.is_open()))
                && it.watched.is_none_or(|watched| watched | wanted != watched)
            {
                poller.watch_once(
                    connection,
                    token::of_rail(token::OUTGOING, index, *peer),
                    wanted,
                )?;
                it.watched = Some(wanted);
            }
        }
        Ok(())
    }

    /// Whether a connection has frames to write, and the poller would not report room for them.
    pub fn awaits_room_unwatched(&self, channel: &Channel) -> bool {
        let is_watched = |it: &Outgoing| it.watched.is_some_and(|it| it.is_writable());
        self.outgoing.iter().any(|it| it.has_output(channel) && !is_watched(it))
    }

    /// Takes the poller's report of a token of this kind and number.
    pub fn service(&mut self, (kind, number): (u64, usize), channel: &mut Channel) {
        if kind == token::OUTGOING
            && let Some(outgoing) = self.outgoing.get_mut(number)
        {
            outgoing.service(Instant::now(), channel, &self.with);
        }
        for incoming in self.incoming.iter_mut().filter(|it| usize::from(it.path) == number) {
            incoming.is_watched &= kind != token::INCOMING;
        }
    }

    /// When [`review`](Self::review) is next due.
    pub fn deadline(&self) -> Option<Instant> {
        let limit = self.grace.map(|(end, _)| end).or(self.limit());
        self.outgoing.iter().filter_map(|it| it.due).chain(limit).min()
    }

    /// Dials and looks where that is due, and tells whether the link has ended. All that came before
    /// `now` has been read.
    pub fn review(&mut self, now: Instant, channel: &mut Channel) -> Option<Loss> {
        self.outgoing.iter_mut().for_each(|it| it.keep_time(now, channel, &self.with));
        if self.is_reset_by_peer {
            return Some(Loss::Fault(Fault::Reset));
        }
        let is_refused = self.outgoing.iter().any(|it| it.state.shows_exit());
        let may_live = self.shows_life() || self.outgoing.iter().any(|it| it.state.awaits_answer());
        if is_refused && !may_live && self.incoming.iter().all(|it| self.is_cut_off(it)) {
            return Some(Loss::Exit);
        }
        if is_refused {
            // One whose end has been lost would stay open for seconds.
            self.incoming.iter().for_each(|it| it.source.connection.probe_soon());
        }
        let (fault, grace) = (self.fault(now), self.grace.take());
        if fault.is_some() && is_refused {
            let received = self.incoming.iter().map(|it| it.source.received).sum::<u64>();
            self.grace = match grace {
                Some((end, _)) if now < end => grace,
                Some((_, before)) if received.abs_diff(before) < STILL_FLOWING => None,
                _ => Some((now + GRACE, received)),
            };
        }
        fault.filter(|_| self.grace.is_none()).map(Loss::Fault)
    }

    /// Closes every connection, for good.
    pub fn close(&mut self) {
        self.outgoing.drain(..).for_each(|mut it| it.close(&self.with));
        self.incoming.drain(..).for_each(|it| self.with.poller.forget(it.source.connection));
        self.grace = None;
    }

    /// Takes what the user is to be told: each is what "the connection to the peer" does.
    pub fn take_warnings(&mut self) -> Vec<String> {
        for Outgoing { path, state, .. } in &mut self.outgoing {
            let at = path.remote.ip();
            self.warnings.extend(state.warnings.drain(..).map(|event| format!("at {at} {event}")));
        }
        std::mem::take(&mut self.warnings)
    }

    /// At an address that may be anybody's, an accepted connection shows nothing.
    fn shows_life(&self) -> bool {
        self.outgoing.iter().any(|it| it.is_connected() && it.state.is_proven)
    }

    /// Whether its path has gone silent, so that its end may never come.
    fn is_cut_off(&self, incoming: &Incoming) -> bool {
        let has_gone_silent = |it: &&Outgoing| it.state.has_opened && it.state.is_silent();
        // Linux sends no keep-alive while the handshake's last bytes are unacknowledged.
        let answers = incoming.source.connection.answers();
        answers.is_some_and(|it| it.is_awaited && it.silent_for >= self.with.silence)
            || self.outgoing.iter().filter(has_gone_silent).any(|it| it.leads_to(incoming))
    }

    /// When the peer is lost, if no path is connected. It is a little early, so that every rank has
    /// been told within the timeout.
    fn limit(&self) -> Option<Instant> {
        if self.shows_life() {
            return None;
        }
        let heard_at = self.outgoing.iter().map(|it| it.state.heard_at).max()?;
        heard_at.checked_add(self.timeout - self.timeout / 20)
    }

    fn fault(&self, now: Instant) -> Option<Fault> {
        let states = || self.outgoing.iter().map(|it| &it.state);
        if self.outgoing.iter().any(|it| it.is_forbidden)
            || states().any(|it| it.is_reset_for_good() && it.spent_attempts().is_some())
        {
            return Some(Fault::Reset);
        }
        if self.shows_life() {
            return None;
        }
        let spent: Option<Vec<u32>> =
            states().filter(|it| it.has_opened).map(PathState::spent_attempts).collect();
        let outcome = match spent.map(|attempts| attempts.into_iter().max()) {
            Some(Some(attempts)) => {
                format!("in {attempts} attempts, the most that HCCL_OP_RETRY_PARAMS allows")
            }
            // A firewall that has never let this link through is unlikely to relent.
            Some(None)
                if states().all(|it| it.latest.is_some())
                    && states().next()?.latest == Some(End::Rejected) =>
            {
                "at all".into()
            }
            _ if states().any(PathState::is_given_up) => "any more".into(),
            _ if self.limit().is_some_and(|limit| limit <= now) => {
                format!("within {:?} (HCCL_LINK_TIMEOUT)", self.timeout)
            }
            _ => return None,
        };
        let is_relevant = |it: &&Outgoing| it.state.has_opened || !states().any(|it| it.has_opened);
        let paths = || self.outgoing.iter().filter(is_relevant);
        let cause = |it: &Outgoing| {
            let cause = it.state.cause().map_or("no answer".into(), End::to_string);
            format!("at {}: {cause}", it.path.remote)
        };
        Some(Fault::Unreachable {
            why: format!("{outcome}; {}", Vec::from_iter(paths().map(cause)).join("; ")),
            is_silent: paths().all(|it| it.state.is_silent() || it.state.cause().is_none()),
        })
    }
}
