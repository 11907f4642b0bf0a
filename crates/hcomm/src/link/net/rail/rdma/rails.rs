//! All of one link's RDMA rails: making them, making them again, and what the user is told of that.
//!
//! The lower rank *leads*: it chooses the pairs of ports, and offers each rail. Either end may close
//! one, and the channel then sends again by another whatever that rail had not delivered.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::direct::{Destination, Grants};
use super::note::{RailId, Trouble};
use super::pairing::{Outcome, Pairing, Summary};
use super::placer::{Placer, Step, Steps};
use super::ports::{Fabric, MOST_PORTS};
use super::rail::{Rail, Stage};
use super::verbs::Device;
use super::{Adapter, Note};
use crate::error::{Error, Result};
use crate::link::net::Retry;
use crate::link::net::channel::{Channel, Class, Message, Shared};
use crate::link::token;
use crate::log::Level;
use crate::wire::Key;

const UNLIKE: &str = "the two ranks' GIDs are of different kinds; choose others with \
    HCCL_RDMA_DEVICE and HCCL_RDMA_GID_INDEX";

/// What is kept of a pair of ports from one rail to the next.
#[derive(Clone, Default)]
struct Track {
    stream: Option<usize>,
    /// Whether the channel is using that.
    is_open: bool,
    /// Whether the user has been told that it is down.
    is_reported: bool,
}

pub(crate) struct Rdma {
    peer: usize,
    retry: Retry,
    timeout: Duration,
    /// Empty until the peer has told them. So are the pairs, and their tracks.
    peers_ports: Vec<Summary>,
    pairing: Pairing,
    tracks: Vec<Track>,
    rails: Vec<Rail>,
    grants: Grants,
    steps: Steps,
    /// When the leader's next attempt is due.
    next_attempt: Option<Instant>,
    /// The deadline at the last hand-over.
    known_deadline: Option<Instant>,
    /// Why the last rail broke, or else why the first attempt failed.
    cause: Option<String>,
    has_fallen_back: bool,
    /// Why the whole link is to be given up.
    pub failure: Option<String>,
    /// Each is what "the connection to the peer" does.
    pub warnings: Vec<String>,
    /// The bytes that the rails that have gone took in place, and by copy.
    totals: [u64; 2],
    adapter: Arc<Adapter>,
}

impl Rdma {
    pub fn new(adapter: &Arc<Adapter>, peer: usize, (retry, timeout): (Retry, Duration)) -> Self {
        Self {
            peer,
            retry,
            timeout,
            peers_ports: Vec::new(),
            pairing: Pairing::new([&[], &[]], (retry, adapter.is_required), Instant::now()),
            tracks: Vec::new(),
            rails: Vec::new(),
            grants: Grants::default(),
            steps: [Step::Tell(Note::Ports(summaries(adapter)))].into(),
            next_attempt: None,
            known_deadline: None,
            cause: None,
            has_fallen_back: false,
            failure: None,
            warnings: Vec::new(),
            totals: [0; 2],
            adapter: adapter.clone(),
        }
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.rails.iter().any(Rail::is_usable)
    }

    /// When [`review`](Self::review) is next due.
    pub fn deadline(&self) -> Option<Instant> {
        self.rails.iter().filter_map(|rail| rail.deadline).chain(self.next_attempt).min()
    }

    /// Lets the peer write a block at `start`, if that is registered.
    ///
    /// # Safety
    /// The memory is the peer's to write until the last message is [finished](Self::finish) or
    /// the context [revoked](Self::revoke).
    pub unsafe fn grant(&mut self, destination: Destination, start: *mut u8) {
        // SAFETY: the caller promises the same.
        unsafe {
            self.grants.give((destination, start), &mut placers(&mut self.rails), &mut self.steps)
        }
    }

    /// Notes that a message has been used, whichever way it came.
    pub fn finish(&mut self, key: Key) {
        self.grants.finish(key, &mut self.steps);
    }

    /// From now on no device touches the context's memory. Its messages go to the channel.
    pub fn revoke(&mut self, context: u64) {
        self.grants.revoke(context, &mut placers(&mut self.rails), &mut self.steps);
    }

    /// Starts writing a message to its destination, or returns it if the peer has granted none.
    #[inline]
    pub fn place(&mut self, message: Message) -> Option<Message> {
        if !self.grants.has_taken() {
            return Some(message);
        }
        self.grants.send(message, &mut placers(&mut self.rails), &mut self.steps)
    }

    #[inline]
    pub fn has_output(&self, channel: &Channel) -> bool {
        self.rails.iter().any(|rail| channel.has_output(rail.stream))
    }

    /// Moves what it can of the channel's output.
    pub fn send(&mut self, channel: &mut Channel, shared: &mut Shared) {
        for rail in self.rails.iter_mut().filter(|rail| rail.is_usable()) {
            rail.send(channel, shared);
        }
    }

    /// Gives the channel what the devices have brought, and tells if there may be more.
    pub fn receive(&mut self, channel: &mut Channel, shared: &mut Shared) -> Result<bool> {
        let mut has_more = false;
        for rail in &mut self.rails {
            shared.moved |= rail.poll(&mut self.steps);
            has_more |= rail.receive(channel, shared)?;
        }
        Ok(has_more)
    }

    /// Has the poller report each rail's next completion, once.
    pub fn watch(&mut self) -> Result<()> {
        self.rails.iter_mut().try_for_each(|rail| {
            let token = token::of_rail(token::COMPLETIONS, rail.id.pair, self.peer);
            rail.watch(&self.adapter.poller, token, &mut self.steps)
        })
    }

    pub fn is_watched(&self) -> bool {
        self.rails.iter().all(|rail| rail.is_watched)
    }

    /// Takes the poller's report of the token with this number.
    pub fn note_report(&mut self, pair: usize) {
        self.rails.iter_mut().for_each(|rail| rail.is_watched &= rail.id.pair != pair);
    }

    /// Gives the channel what the last step has left for it. Tells if the deadline has come nearer.
    #[inline]
    pub fn hand_over(&mut self, channel: &mut Channel, shared: &mut Shared) -> bool {
        while let Some(step) = self.steps.pop_front() {
            self.take_step(step, channel, shared);
        }
        for index in 0..self.rails.len() {
            let rail = &mut self.rails[index];
            rail.time_writes();
            if rail.stage == Stage::Open && !self.tracks[rail.id.pair].is_open {
                self.open(index, channel, shared);
            }
        }
        let deadline = self.deadline();
        let known = std::mem::replace(&mut self.known_deadline, deadline);
        deadline.is_some_and(|deadline| known.is_none_or(|known| deadline < known))
    }

    pub fn heed(&mut self, note: Note, channel: &mut Channel, shared: &mut Shared) -> Result<()> {
        match note {
            Note::Ports(ports) if self.peers_ports.is_empty() && ports.len() <= MOST_PORTS => {
                self.pair_up(ports);
            }
            Note::Offer { rail: id, address, ring } => {
                if !self.is_leader() && self.is_new(id)? {
                    self.begin(id, channel);
                }
                let rail = self.rails.iter_mut().find(|rail| rail.id == id);
                rail.into_iter()
                    .for_each(|it| it.heed_offer((address, ring), &self.adapter.poller));
            }
            Note::Proven(id) => {
                self.rails.iter_mut().filter(|rail| rail.id == id).for_each(Rail::heed_proof);
            }
            Note::Closed(id, trouble) if !self.is_leader() && self.is_new(id)? => {
                self.pairing.begin(id.pair, id.attempt);
                self.note_end(id, trouble, false);
            }
            Note::Closed(id, trouble) => {
                if let Some(index) = self.rails.iter().position(|rail| rail.id == id) {
                    self.close(index, trouble, channel, shared)?;
                }
            }
            Note::Renewal { rail: id, generation, address } => {
                for rail in self.rails.iter_mut().filter(|rail| rail.id == id) {
                    rail.placer.heed_renewal(generation, address, &mut self.steps);
                }
            }
            Note::Grant(grant) => self.grants.take(grant, &placers(&mut self.rails)),
            Note::Release(last) => self.grants.release(last),
            Note::Placed(key) => channel.place(key, self.grants.granted(key)),
            Note::Ports(_) | Note::Refusal(_) | Note::Failure(_) => {
                return Err(Error::Damaged(self.peer).into());
            }
        }
        Ok(())
    }

    /// Closes the rails that have broken, and begins the attempts that are due.
    pub fn review(&mut self, channel: &mut Channel, shared: &mut Shared) -> Result<()> {
        let (now, heals) = (Instant::now(), self.retry != Retry::Never);
        for index in (0..self.rails.len()).rev() {
            let trouble = self.rails[index].review(now, heals, &mut self.steps);
            // One that has opened in this very step counts as open.
            self.hand_over(channel, shared);
            if let Some(trouble) = trouble {
                let trouble = self.locate(self.rails[index].id, trouble);
                self.close(index, trouble, channel, shared)?;
            }
        }
        if self.rails.iter().any(Rail::is_stalled) {
            // If the cause is common to them, the frames must not wait out each in turn.
            self.rails.iter_mut().for_each(Rail::check_path);
        }
        while self.failure.is_none()
            && self.next_attempt.is_some_and(|due| due <= now)
            && let Some(pair) = self.pairing.next(now)
        {
            self.begin(RailId { pair, attempt: self.pairing.pairs[pair].attempt + 1 }, channel);
        }
        Ok(())
    }

    /// Drops every rail. What they were writing in place is never sent.
    pub fn end(self, channel: &mut Channel) {
        self.rails.iter().for_each(|rail| channel.close_stream(rail.stream));
    }

    /// Tells the user once that TCP carries the link, or has the link fail if it may not.
    pub fn fall_back(&mut self, why: &str) {
        if self.adapter.is_required {
            self.failure.get_or_insert(format!("HCCL_LINK is roce, but {why}"));
        } else if !std::mem::replace(&mut self.has_fallen_back, true) {
            let line = || format!("using TCP to rank {}, not RDMA: {why}", self.peer);
            self.adapter.log(Level::Warning, line);
        }
    }

    fn take_step(&mut self, step: Step, channel: &mut Channel, Shared { pool, .. }: &mut Shared) {
        match step {
            Step::Tell(note) => channel.note(&note.encode(), None, pool),
            Step::Announce(message) => {
                channel.note(&Note::Placed(message.key).encode(), Some(message), pool);
            }
            Step::Resend(message) => channel.send(message),
            Step::Warn(id, why) => self.adapter.log(Level::Warning, || {
                let (peer, route) = (self.peer, self.route(id));
                format!("copying a message to rank {peer}, because a write in place {route} failed: {why}")
            }),
        }
    }

    fn pair_up(&mut self, theirs: Vec<Summary>) {
        let ours = summaries(&self.adapter);
        let ports = if self.is_leader() { [&ours[..], &theirs] } else { [&theirs[..], &ours] };
        self.pairing = Pairing::new(ports, (self.retry, self.adapter.is_required), Instant::now());
        (self.tracks, self.peers_ports) =
            (vec![Track::default(); self.pairing.pairs.len()], theirs);
        if self.tracks.is_empty() {
            self.fall_back(UNLIKE);
        }
        self.plan();
    }

    /// Whether this is the first that the follower hears of an attempt.
    fn is_new(&self, id: RailId) -> Result<bool> {
        let pair = self.pairing.pairs.get(id.pair).ok_or(Error::Damaged(self.peer))?;
        Ok(id.attempt > pair.attempt && self.rails.iter().all(|rail| rail.id.pair != id.pair))
    }

    fn begin(&mut self, id: RailId, channel: &mut Channel) {
        self.pairing.begin(id.pair, id.attempt);
        let (device, theirs) = self.ends(id);
        let (device, speed) =
            (device.clone(), device.port.speed.into_iter().chain(theirs.speed).min());
        let stream = self.tracks[id.pair]
            .stream
            .get_or_insert_with(|| channel.add_stream(Class::Rdma, speed));
        let (path, role) =
            ((id, self.pairing.pairs[id.pair].mtu, speed), (*stream, self.is_leader()));
        match Rail::new((&self.adapter, &device), path, role, &mut self.steps) {
            Ok(rail) => self.rails.push(rail),
            Err(why) => {
                let trouble = self.locate(id, Trouble { why, mtu: None });
                self.steps.push_back(Step::Tell(Note::Closed(id, trouble.clone())));
                self.note_end(id, trouble, false);
            }
        }
        self.plan();
    }

    #[cold]
    fn open(&mut self, index: usize, channel: &mut Channel, shared: &mut Shared) {
        let rail @ &Rail { id, stream, .. } = &self.rails[index];
        self.adapter.log(Level::Info, || {
            format!("using RDMA to rank {}, {}; {}", self.peer, self.route(id), rail.describe())
        });
        if std::mem::take(&mut self.tracks[id.pair].is_reported) {
            self.warnings.push(format!("by RDMA {} is back", self.route(id)));
        }
        (self.tracks[id.pair].is_open, shared.moved) = (true, true);
        channel.open_stream(stream);
        self.pairing.open(id.pair, Instant::now());
        self.plan();
    }

    /// The note goes even in answer to the peer's, which then finds no rail.
    fn close(
        &mut self,
        index: usize,
        trouble: Trouble,
        channel: &mut Channel,
        shared: &mut Shared,
    ) -> Result<()> {
        let mut rail = self.rails.remove(index);
        let note = Note::Closed(rail.id, trouble.clone());
        let read = rail.close(note, (channel, shared), &mut self.steps);
        channel.close_stream(rail.stream);
        shared.moved = true;
        (0..2).for_each(|way| self.totals[way] += rail.totals()[way]);
        self.note_end(rail.id, trouble, rail.has_port_gone_down());
        read
    }

    /// The user may have been told of the cause already, if it `is_our_port`.
    fn note_end(&mut self, id: RailId, Trouble { why, mtu }: Trouble, is_our_port: bool) {
        let (now, route) = (Instant::now(), self.route(id));
        self.pairing.close(id.pair, mtu, now);
        self.plan();
        if std::mem::take(&mut self.tracks[id.pair].is_open) {
            if self.retry == Retry::Never {
                self.failure
                    .get_or_insert(format!("HCCL_OP_RETRY_ENABLE forbids healing, and {why}"));
            } else if !is_our_port {
                let meanwhile = match (self.pairing.has_open(), self.adapter.is_required) {
                    (true, _) => "other ports carry its messages",
                    (false, true) => "its messages wait",
                    (false, false) => "TCP carries its messages",
                };
                self.warnings.push(format!("by RDMA is down, so {meanwhile}: {why}"));
                self.tracks[id.pair].is_reported = true;
            }
            self.cause = Some(why);
            return;
        }
        match mtu {
            Some(mtu) => self.warnings.push(format!(
                "by RDMA {route} drops large packets, and goes on with an MTU of {mtu}; raise the \
                 MTU of the switches on its path, or set HCCL_RDMA_MTU"
            )),
            None => self
                .adapter
                .log(Level::Info, || format!("no RDMA rail to rank {}: {why}", self.peer)),
        }
        let cause = if mtu.is_none() { self.cause.get_or_insert(why).clone() } else { why };
        let limit = match self.pairing.outcome(self.timeout, now) {
            None => return,
            Some(Outcome::NeverOpened) => return self.fall_back(&cause),
            Some(Outcome::Spent { attempts }) => {
                format!("in {attempts} attempts, the most that HCCL_OP_RETRY_PARAMS allows")
            }
            Some(Outcome::TimedOut) => format!("within {:?} (HCCL_LINK_TIMEOUT)", self.timeout),
        };
        if self.adapter.is_required {
            self.fall_back(&format!("it could not be made again {limit}; at first, {cause}"));
        }
    }

    fn plan(&mut self) {
        self.next_attempt = self.is_leader().then(|| self.pairing.due()).flatten();
    }

    /// Says where it was met, since the peer is told too.
    fn locate(&self, id: RailId, trouble: Trouble) -> Trouble {
        let why = format!("on rank {}, {}: {}", self.adapter.rank, self.route(id), trouble.why);
        Trouble { why, ..trouble }
    }

    fn is_leader(&self) -> bool {
        self.adapter.rank < self.peer
    }

    fn ends(&self, id: RailId) -> (&Arc<Device>, Summary) {
        let (ports, ours) = (self.pairing.pairs[id.pair].ports, usize::from(!self.is_leader()));
        (&self.adapter.devices[ports[ours]], self.peers_ports[ports[1 - ours]])
    }

    fn route(&self, id: RailId) -> String {
        let (device, theirs) = self.ends(id);
        format!("from {} to GID {}", device.port, theirs.gid)
    }
}

impl Drop for Rdma {
    fn drop(&mut self) {
        let total =
            |way: usize| self.rails.iter().fold(self.totals[way], |sum, it| sum + it.totals()[way]);
        if self.pairing.pairs.iter().any(|pair| pair.has_worked) {
            let (peer, direct, piped) = (self.peer, total(0), total(1));
            self.adapter.log(Level::Info, || {
                format!("RDMA took to rank {peer} {direct} bytes in place and {piped} by copy")
            });
        }
    }
}

/// Those of a rail that has failed are among them: their pairs live until it is closed.
fn placers(rails: &mut [Rail]) -> Vec<&mut Placer> {
    rails.iter_mut().filter(|rail| rail.stage == Stage::Open).map(|rail| &mut rail.placer).collect()
}

fn summaries(adapter: &Adapter) -> Vec<Summary> {
    let ports = adapter.devices.iter().map(|device| &device.port);
    let is_infiniband = |fabric| fabric == Fabric::InfiniBand;
    ports
        .map(|it| Summary { gid: it.gid, is_infiniband: is_infiniband(it.fabric), speed: it.speed })
        .collect()
}
