//! A call whose ranks share a GPU, and in which one rank's kernels read and write the buffers of all.
//!
//! The others signal once their streams have got there, and offer their buffers to that *leader*. It
//! waits for those signals, runs the kernels, signals back and accepts. If it declines, the call is
//! staged instead.
//!
//! A failed call must shut the leader out. So its kernels first say that they are serving, and then do
//! nothing if the flags are spoilt. A rank that gives up first spoils them, and then waits for as long
//! as the leader is serving.

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable, bytes_of};
use hccl_plan::Collective;
use hcomm::cuda::{Address, Fold, Result};

use super::flags::MAX_RANKS;
use super::footprint::{Footprint, address};
use super::mailbox::{Label, Mailbox, OFFER};
use super::mappings::Location;
use super::peers::{Reached, Signals};
use super::pool::Pooled;
use super::staging::Slot;
use crate::call::{Pattern, Position, Request, Signature};

/// Which of a rank's buffers: the one that the call reads, or the one that it writes.
const READ: usize = 0;
const WRITTEN: usize = 1;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Offer {
    /// 1 if its buffers can be used. Otherwise the rest means nothing.
    is_usable: u32,
    slot: u32,
    /// The counts of its own signal, and of the leader's.
    ready: u32,
    done: u32,
    locations: [Location; 2],
    /// Only as many are sent as the call has.
    blocks: [[Extent; 2]; MAX_RANKS],
}

#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Extent {
    start: Address,
    bytes: u64,
}

/// The blocks that one kernel reads, and those that it writes.
type Kernel = (Vec<Extent>, Vec<Extent>);

pub(super) struct ServedCall {
    signature: Signature,
    offer: Box<Offer>,
    offer_bytes: usize,
    /// The leader first. Of a send and its receive, that is the receiver.
    ranks: Vec<usize>,
    leads: bool,
    slot: Option<Pooled<Slot>>,
    is_offered: bool,
}

impl ServedCall {
    pub fn new(request: &Request<'_>, footprint: &Footprint, position: Position) -> Self {
        let Position { rank, ranks } = position;
        let (ranks, leads) = match request.pattern {
            Pattern::Send { to } => (vec![to, rank], false),
            Pattern::Recv { from } => (vec![rank, from], true),
            _ => (Vec::from_iter(0..ranks), rank == 0),
        };
        let mut offer = Box::new(Offer::zeroed());
        for (side, blocks) in footprint.used.iter().enumerate() {
            for &block in blocks {
                let piece = footprint.chunks.piece(block, 0);
                offer.blocks[block.index()][side] =
                    Extent { start: address(piece), bytes: piece.whole as u64 };
            }
        }
        // There, one kernel would overwrite what another has yet to read.
        let swaps =
            request.in_place && request.pattern == Pattern::Collective(Collective::AllToAll);
        offer.is_usable = u32::from(!swaps);
        let offer_bytes = offset_of!(Offer, blocks) + footprint.blocks * size_of::<[Extent; 2]>();
        let signature = request.signature;
        Self { signature, offer, offer_bytes, ranks, leads, slot: None, is_offered: false }
    }

    /// Queues what can be queued now. In the end it tells whether the call has been served.
    pub fn advance(&mut self, signals: Signals<'_>, mailbox: &mut Mailbox) -> Result<Option<bool>> {
        if self.leads { self.lead(signals, mailbox) } else { self.follow(signals, mailbox) }
    }

    /// If the call has been cut short, this tells which rank may yet be using its buffers.
    pub fn shut_out(&self, signals: Signals<'_>) -> Option<usize> {
        self.is_offered.then(|| {
            signals.peers.flags.spoil(signals.rank());
            self.ranks[0]
        })
    }

    pub fn end(&mut self, signals: Signals<'_>) -> Result<()> {
        signals.peers.slots.give_back(signals.stream, self.slot.take())
    }

    fn follow(&mut self, signals: Signals<'_>, mailbox: &mut Mailbox) -> Result<Option<bool>> {
        let (rank, leader) = (signals.rank(), self.ranks[0]);
        if self.slot.is_none() {
            self.slot = signals.peers.slots.take(signals.user(), 0)?;
        }
        let Some(slot) = &mut self.slot else { return Ok(None) };
        if !self.is_offered {
            let offer = &mut *self.offer;
            if !signals.peers.is_near(leader) && offer.locate(signals).is_none() {
                offer.is_usable = 0;
            }
            (offer.slot, offer.ready) = (slot.number.into(), slot.advance(rank));
            offer.done = slot.next(leader);
            signals.signal((rank, slot.number), offer.ready)?;
            mailbox.send(label(leader), &bytes_of(offer)[..self.offer_bytes]);
            self.is_offered = true;
        }
        let Some(answer) = mailbox.receive::<u8>(&[label(leader).reply()], 1) else {
            return Ok(None);
        };
        if answer == [1] {
            signals.wait(leader, (rank, slot.number), slot.advance(leader))?;
        }
        self.is_offered = false;
        Ok(Some(answer == [1]))
    }

    fn lead(&mut self, signals: Signals<'_>, mailbox: &mut Mailbox) -> Result<Option<bool>> {
        let labels = Vec::from_iter(self.ranks[1..].iter().copied().map(label));
        let Some(mut offers) = mailbox.receive::<Offer>(&labels, self.offer_bytes) else {
            return Ok(None);
        };
        offers.insert(0, *self.offer);
        let reached = self.ranks.iter().zip(&mut offers).map(|(&rank, it)| it.reach(signals, rank));
        let reached: Option<Vec<_>> = reached.collect();
        let kernels = reached.as_ref().and_then(|_| kernels(signals.call.1, &offers));
        if kernels.is_some() {
            self.slot = signals.peers.slots.take(signals.user(), 0)?;
        }
        if let (Some(kernels), Some(slot)) = (kernels, &self.slot) {
            let followers = || self.ranks.iter().zip(&offers).skip(1);
            for (&rank, offer) in followers() {
                signals.wait(rank, (rank, offer.slot as u8), offer.ready)?;
            }
            self.launch(signals, slot, &kernels)?;
            for (&rank, offer) in followers() {
                signals.signal((rank, offer.slot as u8), offer.done)?;
            }
        }
        let is_served = self.slot.is_some();
        labels.iter().for_each(|label| mailbox.send(label.reply(), &[is_served.into()]));
        Ok(Some(is_served))
    }

    fn launch(&self, signals: Signals<'_>, slot: &Slot, kernels: &[Kernel]) -> Result<()> {
        if kernels.is_empty() {
            return Ok(());
        }
        let Signals { stream, peers, .. } = signals;
        let Signature { data_type, reduction, .. } = self.signature;
        let (serving, spoilt) = peers.flags.serving_and_spoilt(signals.rank(), slot.number);
        // SAFETY: `GpuComm` drops the flags only once the device is idle, and a slot is never freed.
        unsafe { stream.set_guard(slot.address(), (serving, spoilt))? };
        let starts = |blocks: &[Extent]| Vec::from_iter(blocks.iter().map(|block| block.start));
        let launched = kernels.iter().try_for_each(|(inputs, outputs)| {
            let reduction = reduction.filter(|_| inputs.len() > 1);
            // SAFETY: each rank has checked that its blocks are on this GPU and aligned, and keeps
            // them until the signal that follows, or else has shut these kernels out. They have one
            // length, and those of a rank are the same memory or apart.
            unsafe {
                stream.fold(Fold {
                    outputs: &starts(outputs),
                    inputs: &starts(inputs),
                    bytes: inputs[0].bytes as usize,
                    reduction: reduction.map(|it| (data_type, it, inputs.len() as u32)),
                    guard: Some(slot.address()),
                })
            }
        });
        // SAFETY: as for the guard.
        launched.and(unsafe { stream.write_value(serving, 0) })
    }
}

impl Offer {
    /// Finds the one allocation that each buffer lies in, unless another process cannot map it.
    fn locate(&mut self, signals: Signals<'_>) -> Option<()> {
        for side in [READ, WRITTEN] {
            let mut blocks = self.blocks.iter().map(|it| it[side]).filter(|it| it.bytes > 0);
            let Some(first) = blocks.clone().next() else { continue };
            let location = Location::of(signals.stream.device(), first.start).ok()?;
            blocks.all(|it| location.contains(it.start, it.bytes)).then_some(())?;
            self.locations[side] = location;
        }
        Some(())
    }

    /// Gives the blocks this process's addresses, if it can.
    fn reach(&mut self, signals: Signals<'_>, rank: usize) -> Option<[Reached; 2]> {
        (self.is_usable == 1).then_some(())?;
        let reach = |side: usize| signals.reach(rank, &self.locations[side]).ok();
        let reached = [reach(READ)?, reach(WRITTEN)?];
        for (block, reached) in self.blocks.iter_mut().flat_map(|it| it.iter_mut().zip(&reached)) {
            block.start = reached.translate(block.start);
        }
        Some(reached)
    }
}

fn label(peer: usize) -> Label {
    Label { peer, step: OFFER, pair_bytes: None }
}

/// There are none for ranks that disagree on a length. Staging the call will name them.
fn kernels(pattern: Pattern, offers: &[Offer]) -> Option<Vec<Kernel>> {
    use Collective::*;
    let (all, one) = (|| 0..offers.len(), |rank| rank..rank + 1);
    let blocks = |side: usize, ranks: std::ops::Range<usize>, index: usize| {
        Vec::from_iter(offers[ranks].iter().map(|offer| offer.blocks[index][side]))
    };
    let kernel = |from, into, index| (blocks(READ, from, index), blocks(WRITTEN, into, index));
    let mut kernels: Vec<Kernel> = match pattern {
        Pattern::Collective(AllReduce | Barrier) => vec![kernel(all(), all(), 0)],
        Pattern::Collective(Reduce { root }) => vec![kernel(all(), one(root), 0)],
        Pattern::Collective(Broadcast { root }) => {
            let (input, mut outputs) = kernel(one(root), all(), 0);
            outputs.remove(root);
            vec![(input, outputs)]
        }
        Pattern::Collective(ReduceScatter) => all().map(|it| kernel(all(), one(it), it)).collect(),
        Pattern::Collective(AllGather) => all().map(|it| kernel(one(it), all(), it)).collect(),
        Pattern::Collective(Scatter { root }) => {
            all().map(|it| kernel(one(root), one(it), it)).collect()
        }
        Pattern::Collective(Gather { root }) => {
            all().map(|it| kernel(one(it), one(root), it)).collect()
        }
        Pattern::Collective(AllToAll) => {
            let pair = |from, to| (blocks(READ, one(from), to), blocks(WRITTEN, one(to), from));
            all().flat_map(|from| all().map(move |to| pair(from, to))).collect()
        }
        Pattern::Collective(_) => return None,
        _ => vec![kernel(one(1), one(0), 0)],
    };
    for (inputs, outputs) in &mut kernels {
        inputs.iter().chain(&*outputs).all(|it| it.bytes == inputs[0].bytes).then_some(())?;
        outputs.retain(|output| output.bytes > 0 && inputs[..] != [*output]);
    }
    kernels.retain(|(_, outputs)| !outputs.is_empty());
    Some(kernels)
}
