//! One call on a GPU: the way that its data takes, and its job.

use std::sync::Arc;

use hccl_plan::Collective;
use hcomm::Envelope;
use hcomm::cuda::{self as driver, Device, Stream};

use super::allocation::Allocation;
use super::backend::{Programs, StagedCall};
use super::footprint::{Footprint, check_memory};
use super::mailbox::Mailbox;
use super::peers::{Peers, Sharing, Signals};
use super::pool::Pool;
use super::relay::{Relayed, RelayedCall, Ring};
use super::served::ServedCall;
use super::unsupported;
use crate::base::Result;
use crate::call::{Pattern, Position, Request};
use crate::exec::engine::Engine;
use crate::exec::execution::{Execution, Kind};
use crate::exec::group::Group;
use crate::exec::host::Turn;
use crate::exec::job::Job;
use crate::exec::state::GroupId;

/// Keeps such a call from matching the same one on the host's memory.
const MARK: u64 = u64::from_le_bytes(*b"on a GPU");

/// What a rank's calls on its GPU share.
pub(crate) struct AttachedGpu {
    pub device: Device,
    pub position: Position,
    /// Without them, every call goes through the host.
    pub peers: Option<Peers>,
    programs: Programs,
    rings: Pool<Ring>,
}

/// What a job does for a call on a GPU.
pub(in crate::exec) enum GpuPart {
    Messages(Mailbox),
    Relayed(Relayed),
}

/// One collective, send or receive.
pub(crate) struct GpuCall {
    pub pattern: Pattern,
    pub lane: u64,
    envelope: Envelope,
    bytes: usize,
    /// The ways that it may take. One that is not served is staged, and with neither it is relayed.
    served: Option<ServedCall>,
    staged: Option<StagedCall>,
    relayed: Option<RelayedCall>,
    _buffers: Vec<Arc<Allocation>>,
}

impl AttachedGpu {
    pub fn new(device: Device, position: Position, peers: Option<Peers>) -> Self {
        Self {
            device,
            position,
            peers,
            programs: Programs::default(),
            rings: Pool::new(usize::MAX),
        }
    }

    /// What the call's ranks share, unless it must go through the host. They all find the same.
    fn sharing(&self, request: &Request<'_>) -> Option<(&Peers, Sharing)> {
        let (peers, signature) = (self.peers.as_ref()?, request.signature);
        let sharing = match request.pattern {
            _ if signature.reduction.is_some() && !Stream::can_fold(signature.data_type) => None,
            Pattern::Send { to: peer } | Pattern::Recv { from: peer } => {
                peers.mates.get(&peer).map(|mate| mate.sharing)
            }
            _ => peers.sharing,
        };
        Some((peers, sharing?))
    }
}

impl GpuCall {
    /// A kernel that meets a bad address ends every stream of the process, so the likely ones are
    /// refused here. This has no effect.
    pub fn new(gpu: &AttachedGpu, request: &Request<'_>) -> Result<Self> {
        if request.pattern == Pattern::RecvAny {
            return Err(unsupported("a receive from any rank", "name the rank"));
        }
        let (footprint, sharing) = (Footprint::whole(request, gpu.position), gpu.sharing(request));
        let is_served = matches!(sharing, Some((_, Sharing::Buffers)));
        Ok(Self {
            pattern: request.pattern,
            lane: request.lane,
            envelope: Envelope::default(),
            bytes: footprint.chunks.bytes(),
            _buffers: check_memory(gpu.device, request, &footprint)?,
            served: is_served.then(|| ServedCall::new(request, &footprint, gpu.position)),
            staged: sharing.map(|(peers, it)| StagedCall::new(peers, &gpu.programs, request, it)),
            relayed: None,
        })
    }

    /// Gives it its number. From here on its job must be polled to its end, or the group fail.
    pub fn begin(
        &mut self,
        engine: &mut Engine,
        id: GroupId,
        request: &Request<'_>,
    ) -> Result<Box<Job>> {
        let on_host = match (&self.staged, request.pattern) {
            (None, _) => Request { in_place: false, ..*request },
            (_, Pattern::Collective(_)) => Request::empty(
                request.signature,
                Pattern::Collective(Collective::Barrier),
                self.lane,
            ),
            (_, transfer) => Request::empty(request.signature, transfer, self.lane),
        };
        let on_host = Request { shared_counts: request.shared_counts ^ MARK, ..on_host };
        let mut job = engine.begin(id, &[on_host])?;
        job.bytes = self.bytes;
        let call = &mut job.calls[0];
        let part = match self.staged {
            Some(_) => GpuPart::Messages(Mailbox::default()),
            None => {
                let (relayed, part) = RelayedCall::new(&on_host, call, engine.state.group(id));
                self.relayed = Some(relayed);
                GpuPart::Relayed(part)
            }
        };
        (self.envelope, call.host.may_be_shorter) = (call.envelope, false);
        call.kind = Kind::Gpu(Box::new(part));
        Ok(job)
    }

    /// Queues what can be queued now, given what its `job` has got.
    pub fn advance(
        &mut self,
        gpu: &AttachedGpu,
        stream: &Stream,
        job: &mut Job,
    ) -> driver::Result<()> {
        let Execution { kind: Kind::Gpu(part), host, cursor, .. } = &mut job.calls[0] else {
            return Ok(());
        };
        match (&mut **part, self.signals(gpu, stream), &mut self.relayed) {
            (GpuPart::Relayed(part), _, Some(relayed)) => {
                relayed.advance((stream, &gpu.rings), cursor.chunk, (&mut host.chunks, part))?
            }
            (GpuPart::Messages(mailbox), Some(signals), _) if !mailbox.is_closed => {
                mailbox.is_closed = self.advance_on_device(signals, mailbox)?
            }
            _ => {}
        }
        Ok(())
    }

    fn advance_on_device(
        &mut self,
        signals: Signals<'_>,
        mailbox: &mut Mailbox,
    ) -> driver::Result<bool> {
        if let Some(served) = &mut self.served {
            let Some(is_served) = served.advance(signals, mailbox)? else { return Ok(false) };
            served.end(signals)?;
            self.served = None;
            if is_served {
                return Ok(true);
            }
        }
        self.staged.as_mut().map_or(Ok(true), |staged| staged.advance(signals, mailbox))
    }

    /// Whether its job may be waiting for the stream, of which no peer will bring news.
    pub fn awaits_stream(&self) -> bool {
        self.relayed.as_ref().is_some_and(RelayedCall::awaits_stream)
    }

    /// For a call that has been cut short: keeps its peers from beginning to use its buffers, and
    /// tells which rank is using them still.
    pub fn shut_out(&self, gpu: &AttachedGpu, stream: &Stream) -> Option<usize> {
        let signals = self.signals(gpu, stream)?;
        self.served.as_ref()?.shut_out(signals).filter(|&it| signals.peers.flags.is_serving(it))
    }

    /// Queues what is left once its job is over, and gives back what it has taken.
    pub fn end(&mut self, gpu: &AttachedGpu, stream: &Stream, has_run: bool) -> driver::Result<()> {
        match (self.signals(gpu, stream), &mut self.served, &mut self.staged, &mut self.relayed) {
            (.., Some(relayed)) => relayed.end((stream, &gpu.rings), has_run),
            (Some(signals), Some(served), ..) => served.end(signals),
            (Some(signals), _, Some(staged), _) => staged.end(signals),
            _ => Ok(()),
        }
    }

    fn signals<'a>(&self, gpu: &'a AttachedGpu, stream: &'a Stream) -> Option<Signals<'a>> {
        Some(Signals { peers: gpu.peers.as_ref()?, stream, call: (self.envelope, self.pattern) })
    }
}

impl Execution {
    /// As [`advance`](Self::advance).
    #[cold]
    pub(in crate::exec) fn advance_for_gpu(
        &mut self,
        group: &Group,
        turn: &mut Turn<'_>,
    ) -> hcomm::Result<bool> {
        let Kind::Gpu(mut part) = std::mem::replace(&mut self.kind, Kind::Failed) else {
            return Ok(false);
        };
        let outcome = match &mut *part {
            GpuPart::Messages(mailbox) => {
                mailbox.exchange((self.envelope, &mut self.host), group, turn, &mut self.awaited)
            }
            GpuPart::Relayed(relayed) => relayed.run(self, group, turn),
        };
        self.kind = Kind::Gpu(part);
        outcome
    }
}
