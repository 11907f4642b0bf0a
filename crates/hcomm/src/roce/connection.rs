//! RDMA to one peer: setting it up, and dealing out its completions.
//!
//! Two devices may have no path between them, so a connection is used only once a write has been
//! acknowledged in each direction. Until then, either end may still refuse.

use std::io::IoSlice;
use std::net::Ipv6Addr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::direct::{self, Direct, Outgoing};
use super::fault::{NO_PATH, failure};
use super::ffi::{IBV_WC_SUCCESS, ibv_wc};
use super::pipe::{self, Pipe};
use super::verbs::{Completions, Result};
use super::{Adapter, Note};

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

/// Why a connection has ended.
pub(crate) enum Trouble {
    /// The peer cannot be using it yet.
    Unusable(String),
    /// Messages may have been lost.
    Broken(String),
}

pub(crate) struct Connection<M> {
    pub pipe: Pipe,
    pub direct: Direct<M>,
    /// What is to go to the peer over TCP.
    pub notes: Vec<Note>,
    /// When [`trouble`](Self::trouble) is next to be asked.
    pub deadline: Option<Instant>,
    stage: Stage,
    is_peer_proven: bool,
    peers_gid: Option<Ipv6Addr>,
    fault: Option<String>,
    completions: Arc<Completions>,
    adapter: Arc<Adapter>,
}

impl<M: Outgoing> Connection<M> {
    pub fn offer(adapter: &Arc<Adapter>) -> Result<Self> {
        let on_port = |why| format!("on {}: {why}", adapter.device.port);
        let completions =
            Completions::new(&adapter.device, pipe::COMPLETIONS + direct::COMPLETIONS);
        let completions = Arc::new(completions.map_err(on_port)?);
        let pipe = Pipe::new(&completions).map_err(on_port)?;
        Ok(Self {
            notes: vec![Note::Offer { address: pipe.pair.address, ring: pipe.ring() }],
            pipe,
            direct: Direct::new(adapter.clone(), completions.clone()),
            deadline: None,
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

    /// Its ends and its settings.
    pub fn describe(&self) -> String {
        format!("{}; {}", self.route(), self.pipe.pair.describe().unwrap_or_else(|why| why))
    }

    pub fn heed(&mut self, note: Note) {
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

    /// Writes to the pipe, and tells how much it took.
    pub fn write(&mut self, slices: &mut [IoSlice<'_>]) -> usize {
        self.pipe.write(slices).map_err(|why| self.fail(why)).unwrap_or(0)
    }

    /// Call it after reading the pipe.
    pub fn repay(&mut self) {
        self.pipe.repay().unwrap_or_else(|why| self.fail(why));
    }

    /// Makes this readable at the next completion. [`poll`](Self::poll) once more before sleeping.
    pub fn arm(&mut self) {
        self.completions.arm().unwrap_or_else(|why| self.fail(why));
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

    pub fn route(&self) -> String {
        let to = self.peers_gid.map(|gid| format!(" to GID {gid}")).unwrap_or_default();
        format!("from {}{to}", self.adapter.device.port)
    }
}

impl<M> AsFd for Connection<M> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.completions.as_fd()
    }
}
