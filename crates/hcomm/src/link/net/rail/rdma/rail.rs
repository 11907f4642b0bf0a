//! RDMA to one peer: setting it up, and dealing out its completions.
//!
//! Two devices may have no path between them, so a rail is used only once a write has been
//! acknowledged in each direction. Until then, either end may still refuse.

use std::net::Ipv6Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::direct::{self, Direct, Step};
use super::fault::{NO_PATH, failure};
use super::ffi::{IBV_WC_SUCCESS, ibv_wc};
use super::pipe::{self, Pipe};
use super::verbs::{Completions, Result};
use super::{Adapter, Note};
use crate::link::net::channel::{Channel, Class, Pool, Reader, Shared};
use crate::link::token;
use crate::log::Level;
use crate::sys::poller::{Interest, Poller};

/// How long the first write may take after it has been sent again, where TCP would do instead.
const PROBE_TIME: Duration = Duration::from_secs(3);
/// Writes to a peer that has died fail too. Its sockets get this long to show that.
const GRACE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Offered,
    Connected,
    Probing,
    Proven,
}

/// Why a rail has ended.
pub(crate) enum Trouble {
    /// The peer cannot be using it yet.
    Unusable(String),
    /// Messages may have been lost.
    Broken(String),
}

pub(crate) struct Rdma {
    peer: usize,
    /// The channel's stream that it carries.
    pub stream: usize,
    reader: Reader,
    pipe: Pipe,
    pub direct: Direct,
    /// What is to go to the peer over TCP.
    notes: Vec<Note>,
    /// When [`trouble`](Self::trouble) is next to be asked, and what that was at the last
    /// hand-over.
    pub deadline: Option<Instant>,
    known_deadline: Option<Instant>,
    /// Whether the poller would report its next completion.
    pub is_watched: bool,
    stage: Stage,
    is_peer_proven: bool,
    peers_gid: Option<Ipv6Addr>,
    fault: Option<String>,
    completions: Arc<Completions>,
    adapter: Arc<Adapter>,
}

impl Rdma {
    pub fn offer(adapter: &Arc<Adapter>, channel: &mut Channel) -> Result<Self> {
        let on_port = |why| format!("on {}: {why}", adapter.device.port);
        let completions =
            Completions::new(&adapter.device, pipe::COMPLETIONS + direct::COMPLETIONS);
        let completions = Arc::new(completions.map_err(on_port)?);
        let pipe = Pipe::new(&completions).map_err(on_port)?;
        Ok(Self {
            peer: channel.peer,
            stream: channel.add_stream(Class::Rdma, None),
            reader: Reader::default(),
            notes: vec![Note::Offer { address: pipe.pair.address, ring: pipe.ring() }],
            pipe,
            direct: Direct::new(adapter.clone(), completions.clone()),
            deadline: None,
            known_deadline: None,
            is_watched: false,
            stage: Stage::Offered,
            is_peer_proven: false,
            peers_gid: None,
            fault: None,
            completions,
            adapter: adapter.clone(),
        })
    }

    pub fn is_open(&self) -> bool {
        self.stage == Stage::Proven && self.is_peer_proven && self.fault.is_none()
    }

    pub fn log_opening(&self) {
        self.adapter.log(Level::Info, || {
            let settings = self.pipe.pair.describe().unwrap_or_else(|why| why);
            format!("using RDMA to rank {}, {}; {settings}", self.peer, self.route())
        });
    }

    /// Queues in the channel what its last step has left to send. Tells if its deadline has moved.
    pub fn hand_over(&mut self, channel: &mut Channel, pool: &mut Pool) -> bool {
        self.notes.drain(..).for_each(|note| channel.note(&note.encode(), None, pool));
        while let Some(step) = self.direct.steps.pop_front() {
            match step {
                Step::Tell(note) => channel.note(&note.encode(), None, pool),
                Step::Announce(message) => {
                    channel.note(&Note::Placed(message.key).encode(), Some(message), pool);
                }
                Step::Resend(message) => channel.send(message),
                Step::Warn(why) => self.adapter.log(Level::Warning, || {
                    let (peer, route) = (self.peer, self.route());
                    format!(
                        "copying a message to rank {peer}, because a write in place {route} \
                         failed: {why}"
                    )
                }),
            }
        }
        std::mem::replace(&mut self.known_deadline, self.deadline) != self.deadline
    }

    pub fn heed(&mut self, note: Note, channel: &mut Channel) {
        match (note, self.stage) {
            (Note::Offer { address, ring }, Stage::Offered) => {
                (self.stage, self.peers_gid) = (Stage::Connected, Some(address.gid));
                match self.pipe.connect(&address, ring) {
                    Ok(()) => self.notes.push(Note::Ready),
                    Err(why) => self.fail(why),
                }
            }
            (Note::Ready, Stage::Connected) if self.fault.is_none() => {
                self.stage = Stage::Probing;
                self.deadline =
                    (!self.adapter.is_required).then(|| Instant::now() + self.probe_timeout());
                self.pipe.probe().unwrap_or_else(|why| self.fail(why));
            }
            (Note::Proven, _) => self.is_peer_proven = true,
            (Note::Renewal { generation, address }, _) => {
                self.direct.heed_renewal(generation, address)
            }
            (Note::Grant(grant), _) => self.direct.take_grant(grant),
            (Note::Release(last), _) => self.direct.release(last),
            (Note::Placed(key), _) => channel.place(key, self.direct.granted(key)),
            _ => {}
        }
    }

    /// Takes all completions, and tells whether there were any.
    pub fn poll(&mut self) -> bool {
        let (mut room, mut has_any) = ([ibv_wc::default(); 16], false);
        loop {
            let batch = self.completions.poll(&mut room).map_err(|why| self.fail(why));
            let Ok(batch @ [_, ..]) = batch else { return has_any };
            batch.iter().for_each(|it| self.take(it).unwrap_or_else(|why| self.fail(why)));
            has_any = true;
        }
    }

    /// Has the poller report the next completion, once.
    pub fn watch(&mut self, poller: &Poller) -> crate::Result<()> {
        if !self.is_watched {
            self.completions.arm().unwrap_or_else(|why| self.fail(why));
            let token = token::COMPLETIONS + self.peer as u64;
            poller.watch_once(&*self.completions, token, Interest::READABLE)?;
            self.is_watched = true;
            // Those that came before it was armed raise no event.
            if self.poll() {
                poller.wake();
            }
        }
        Ok(())
    }

    /// Why it is of no more use, if it is not. Call it after [`poll`](Self::poll).
    pub fn trouble(&mut self) -> Option<Trouble> {
        if self.deadline? > Instant::now() {
            return None;
        }
        // This process may have been stopped since it last looked.
        self.poll();
        let probe_timeout = self.probe_timeout();
        let silence = || format!("the first write had no answer in {probe_timeout:.1?}; {NO_PATH}");
        let why = self.deadline.map(|_| self.fault.clone().unwrap_or_else(silence))?;
        let why = format!("{}: {why}", self.route());
        Some(if self.stage == Stage::Proven {
            Trouble::Broken(why)
        } else {
            Trouble::Unusable(why)
        })
    }

    fn take(&mut self, completion: &ibv_wc) -> Result<()> {
        let is_success = completion.status == IBV_WC_SUCCESS;
        match completion.wr_id {
            pipe::RECEIVE | pipe::WRITE if !is_success => {
                return Err(failure(self.adapter.device.library, completion));
            }
            pipe::RECEIVE => return self.pipe.note_arrival(u32::from_be(completion.imm_data)),
            pipe::WRITE => self.pipe.note_delivery(),
            id if is_success => self.direct.note_completion(id, Ok(())),
            id => self
                .direct
                .note_completion(id, Err(failure(self.adapter.device.library, completion))),
        }
        if self.stage == Stage::Probing && self.fault.is_none() {
            (self.stage, self.deadline) = (Stage::Proven, None);
            self.notes.push(Note::Proven);
        }
        Ok(())
    }

    /// The first fault is the cause of the rest.
    fn fail(&mut self, why: String) {
        if self.fault.is_none() {
            let has_written = matches!(self.stage, Stage::Probing | Stage::Proven);
            let grace = if has_written { GRACE } else { Duration::ZERO };
            (self.fault, self.deadline) = (Some(why), Some(Instant::now() + grace));
        }
    }

    fn probe_timeout(&self) -> Duration {
        self.adapter.device.resend_time() + PROBE_TIME
    }

    fn route(&self) -> String {
        let to = self.peers_gid.map(|gid| format!(" to GID {gid}")).unwrap_or_default();
        format!("from {}{to}", self.adapter.device.port)
    }
}

impl Rdma {
    /// Moves what it can of the channel's output.
    pub fn send(&mut self, channel: &mut Channel, shared: &mut Shared) {
        channel.write(self.stream, shared, |spans| {
            self.pipe.write(spans).map_err(|why| self.fail(why)).unwrap_or(0)
        });
    }

    /// Gives the channel what [`poll`](Self::poll) has found, and tells if there may be more.
    pub fn receive(&mut self, channel: &mut Channel, shared: &mut Shared) -> crate::Result<bool> {
        let (_, has_more) =
            channel.read(&mut self.reader, None, shared, |it| self.pipe.read(it))?;
        self.pipe.repay().unwrap_or_else(|why| self.fail(why));
        channel.confirm(self.stream, self.pipe.delivered);
        Ok(has_more)
    }
}

impl Drop for Rdma {
    fn drop(&mut self) {
        let (peer, direct, piped) = (self.peer, self.direct.total, self.pipe.sent);
        if self.stage == Stage::Proven {
            self.adapter.log(Level::Info, || {
                format!("RDMA took to rank {peer} {direct} bytes in place and {piped} by copy")
            });
        }
    }
}
