//! RDMA between two ports: setting it up, dealing out its completions, and seeing it break.
//!
//! Two ports may have no path between them, or one that drops long packets. So a rail opens only
//! once a packet of each length up to the MTU has been acknowledged, in each direction.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::connecting::Connecting;
use super::fault::{NO_PATH, PORT_DOWN, failure};
use super::ffi::{IBV_WC_SUCCESS, ibv_wc};
use super::note::{RailId, Trouble};
use super::pipe::{self, Pipe};
use super::placer::{self, Placer, Step, Steps};
use super::verbs::{Address, Completions, Device, KeyedAddress, LEAST_MTU, Result};
use super::{Adapter, Note};
use crate::link::net::channel::{Channel, Reader, Shared};
use crate::sys::poller::{Interest, Poller};

/// How long a write may take after it has been sent again. The device's own retries take far longer.
const PATIENCE: Duration = Duration::from_secs(3);
/// How often a rail with unfinished writes is looked at.
const TICK: Duration = Duration::from_millis(500);
/// Writes to a peer that has died fail too. Its sockets get this long to show that.
const GRACE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Offered,
    Connecting,
    /// The follower waits here for the leader's probe, ...
    Connected,
    /// With the length of the longest packet that has been acknowledged.
    Probing(Option<u32>),
    /// ... and the leader here for the follower's.
    Proven,
    Open,
}

pub(super) struct Rail {
    pub id: RailId,
    /// The channel's stream that it carries.
    pub stream: usize,
    pub stage: Stage,
    /// It goes before the pipe, whose pair it holds.
    connecting: Option<Connecting>,
    pipe: Pipe,
    pub placer: Placer,
    reader: Reader,
    is_leader: bool,
    /// When it is next to be [reviewed](Self::review).
    pub deadline: Option<Instant>,
    /// For the pipe and for the placer: when it last finished a write or had none, and whether it
    /// has finished one since. Short frames may pass where direct writes are lost.
    moved_at: [Instant; 2],
    has_moved: [bool; 2],
    /// Whether completions have been taken since the last [`receive`](Self::receive).
    has_unread: bool,
    /// Whether the poller would report its next completion.
    pub is_watched: bool,
    /// The device's count when the rail was made.
    outages: u32,
    fault: Option<String>,
    completions: Arc<Completions>,
}

impl Rail {
    /// The leader's end makes its offer at once.
    pub fn new(
        (adapter, device): (&Arc<Adapter>, &Arc<Device>),
        path @ (id, mtu, _): (RailId, u32, Option<u32>),
        (stream, is_leader): (usize, bool),
        steps: &mut Steps,
    ) -> Result<Self> {
        let completions = Completions::new(device, pipe::COMPLETIONS + placer::COMPLETIONS)?;
        let completions = Arc::new(completions);
        let rail = Self {
            id,
            stream,
            stage: Stage::Offered,
            connecting: None,
            pipe: Pipe::new(&completions, mtu)?,
            placer: Placer::new(path, adapter.clone(), completions.clone()),
            reader: Reader::default(),
            is_leader,
            deadline: None,
            moved_at: [Instant::now(); 2],
            has_moved: [false; 2],
            has_unread: false,
            is_watched: false,
            outages: device.outages(),
            fault: None,
            completions,
        };
        steps.extend(is_leader.then(|| rail.offer()));
        Ok(rail)
    }

    pub fn is_usable(&self) -> bool {
        self.stage == Stage::Open && self.fault.is_none()
    }

    pub fn has_port_gone_down(&self) -> bool {
        self.completions.device.outages() != self.outages
    }

    /// Whether its writes had made no progress for a tick when it was last reviewed.
    pub fn is_stalled(&self) -> bool {
        self.is_usable() && self.deadline.is_some_and(|next| self.stuck_since() + 2 * TICK <= next)
    }

    pub fn describe(&self) -> String {
        self.pipe.pair.describe().unwrap_or_else(|why| why)
    }

    /// How many bytes it has taken to the peer in place, and by copy.
    pub fn totals(&self) -> [u64; 2] {
        [self.placer.total, self.pipe.sent]
    }

    pub fn heed_offer(&mut self, (address, ring): (Address, KeyedAddress), poller: &Arc<Poller>) {
        if self.stage == Stage::Offered {
            (self.stage, self.pipe.peers_ring) = (Stage::Connecting, ring);
            self.placer.mtu = self.pipe.pair.address.path_mtu(&address);
            let connecting = Connecting::start(self.pipe.pair.clone(), address, poller.clone());
            self.connecting = connecting.map_err(|why| self.fail(why)).ok();
        }
    }

    pub fn heed_proof(&mut self) {
        match self.stage {
            Stage::Connected => self.probe(),
            Stage::Proven => self.stage = Stage::Open,
            _ => {}
        }
    }

    /// Moves what it can of the channel's output.
    pub fn send(&mut self, channel: &mut Channel, shared: &mut Shared) {
        channel.write(self.stream, shared, |spans| {
            self.pipe.write(spans).map_err(|why| self.fail(why)).unwrap_or(0)
        });
    }

    /// Gives the channel what [`poll`](Self::poll) has found, and tells if there may be more.
    pub fn receive(&mut self, channel: &mut Channel, shared: &mut Shared) -> crate::Result<bool> {
        self.has_unread = false;
        let (_, has_more) =
            channel.read(&mut self.reader, None, shared, |it| self.pipe.read(it))?;
        self.pipe.repay().unwrap_or_else(|why| self.fail(why));
        channel.confirm(self.stream, self.pipe.delivered);
        Ok(has_more)
    }

    /// Takes all completions, and tells whether there were any.
    pub fn poll(&mut self, steps: &mut Steps) -> bool {
        let (mut room, mut has_any) = ([ibv_wc::default(); 16], false);
        loop {
            let batch = self.completions.poll(&mut room).map_err(|why| self.fail(why));
            let Ok(batch @ [_, ..]) = batch else { return has_any };
            batch.iter().for_each(|it| self.take(it, steps).unwrap_or_else(|why| self.fail(why)));
            (has_any, self.has_unread) = (true, true);
        }
    }

    /// Has the poller report the next completion, once.
    pub fn watch(&mut self, poller: &Poller, token: u64, steps: &mut Steps) -> crate::Result<()> {
        if !self.is_watched {
            self.completions.arm().unwrap_or_else(|why| self.fail(why));
            poller.watch_once(&*self.completions, token, Interest::READABLE)?;
            self.is_watched = true;
            // Those that came before it was armed raise no event.
            self.poll(steps);
            if std::mem::take(&mut self.has_unread) {
                poller.wake();
            }
        }
        Ok(())
    }

    /// Starts timing its writes, unless it is doing so. That reads the clock at most once a tick.
    #[inline]
    pub fn time_writes(&mut self) {
        if self.deadline.is_none() && self.stage == Stage::Open && self.is_busy() {
            (self.moved_at, self.has_moved) = ([Instant::now(); 2], [false; 2]);
            self.deadline = Some(self.stuck_since() + TICK);
        }
    }

    /// Writes nothing if it is idle, to find out whether it still works.
    pub fn check_path(&mut self) {
        if self.is_usable() && !self.is_busy() {
            self.pipe.probe(0).unwrap_or_else(|why| self.fail(why));
        }
    }

    /// Does what is due, and tells why it is of no more use, if it is not. Unless the link `heals`,
    /// an open rail gets the time for all the device's retries.
    pub fn review(&mut self, now: Instant, heals: bool, steps: &mut Steps) -> Option<Trouble> {
        let trouble = |why| Some(Trouble { why, mtu: None });
        if self.has_port_gone_down() && (heals || self.stage != Stage::Open) {
            return trouble(PORT_DOWN.into());
        }
        if let Some(outcome) = self.connecting.as_ref().and_then(Connecting::outcome) {
            (self.connecting, self.stage) = (None, Stage::Connected);
            match outcome {
                Err(why) => return trouble(why),
                Ok(()) if self.is_leader => self.probe(),
                Ok(()) => steps.push_back(self.offer()),
            }
        }
        self.deadline.filter(|&deadline| deadline <= now)?;
        // This process may have been stopped since it last looked.
        self.poll(steps);
        self.deadline.filter(|&deadline| deadline <= now)?;
        // Soft-RoCE takes a retry count of 7 for no limit, so the device may never give up.
        let is_final = !heals && self.stage == Stage::Open;
        let patience = self.patience(if is_final { self.completions.device.retries() } else { 0 });
        let silence = || format!("a write had no answer in {patience:.1?}; {NO_PATH}");
        match (self.stage, self.fault.clone()) {
            (Stage::Probing(Some(mtu)), _) => {
                let why = format!("its path drops packets of {} bytes", 2 * mtu);
                return Some(Trouble { why, mtu: Some(mtu) });
            }
            (Stage::Open, None) => {}
            (_, fault) => return trouble(fault.unwrap_or_else(silence)),
        }
        for (pair, is_busy) in self.busy_pairs().into_iter().enumerate() {
            if std::mem::take(&mut self.has_moved[pair]) || !is_busy {
                self.moved_at[pair] = now;
            }
        }
        self.deadline = self.is_busy().then_some(now + TICK);
        (self.stuck_since() + patience <= now).then(silence).and_then(trouble)
    }

    /// Stops both pairs, and gives the channel all that the device has acknowledged: the peer counts
    /// that as sent, and may exit. The `note` is to make the peer close its end.
    pub fn close(
        &mut self,
        note: Note,
        (channel, shared): (&mut Channel, &mut Shared),
        steps: &mut Steps,
    ) -> crate::Result<()> {
        (self.connecting, self.fault) = (None, Some(String::new()));
        self.pipe.pair.halt();
        self.placer.close(note, steps);
        self.poll(steps);
        while self.receive(channel, shared)? {}
        Ok(())
    }

    fn offer(&self) -> Step {
        let (address, ring) = (self.pipe.pair.address, self.pipe.ring());
        Step::Tell(Note::Offer { rail: self.id, address, ring })
    }

    /// Writes are acknowledged in order, so their number shows what length passes.
    fn probe(&mut self) {
        (self.stage, self.deadline) =
            (Stage::Probing(None), Some(Instant::now() + self.patience(0)));
        for doublings in 0..=(self.placer.mtu / LEAST_MTU).ilog2() {
            self.pipe.probe((LEAST_MTU << doublings) as usize).unwrap_or_else(|why| self.fail(why));
        }
    }

    fn take(&mut self, completion: &ibv_wc, steps: &mut Steps) -> Result<()> {
        let outcome = match completion.status {
            IBV_WC_SUCCESS => Ok(()),
            _ => Err(failure(self.completions.device.library, completion)),
        };
        match completion.wr_id {
            pipe::RECEIVE => {
                return outcome
                    .and_then(|()| self.pipe.note_arrival(u32::from_be(completion.imm_data)));
            }
            pipe::WRITE => outcome.map(|()| self.pipe.note_delivery())?,
            id => self.placer.note_completion(id, outcome, steps),
        }
        self.has_moved[usize::from(completion.wr_id != pipe::WRITE)] = true;
        if let (Stage::Probing(passed), None) = (self.stage, &self.fault) {
            self.stage = Stage::Probing(Some(passed.map_or(LEAST_MTU, |bytes| 2 * bytes)));
            if self.pipe.unfinished() == 0 {
                self.stage = if self.is_leader { Stage::Proven } else { Stage::Open };
                self.deadline = None;
                steps.push_back(Step::Tell(Note::Proven(self.id)));
            }
        }
        Ok(())
    }

    /// The first fault is the cause of the rest.
    fn fail(&mut self, why: String) {
        if self.fault.is_none() {
            (self.fault, self.deadline) = (Some(why), Some(Instant::now() + GRACE));
        }
    }

    fn is_busy(&self) -> bool {
        self.busy_pairs().contains(&true)
    }

    fn busy_pairs(&self) -> [bool; 2] {
        [self.pipe.unfinished() > 0, self.placer.is_busy()]
    }

    fn stuck_since(&self) -> Instant {
        self.moved_at[0].min(self.moved_at[1])
    }

    fn patience(&self, retries: u8) -> Duration {
        self.completions.device.resend_time() * (u32::from(retries) + 1) + PATIENCE
    }
}
