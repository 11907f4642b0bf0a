//! The data plane's two tasks: sending one payload to some peers, and folding several into one.

use std::collections::VecDeque;
use std::slice;

use super::{Context, Endpoint, Presence, Staging};
use crate::error::Result;
use crate::kernel::{self, Reducer, Store};
use crate::roce::Destination;
use crate::shm::{Frame, INLINE_BYTES, Lease, Lent, Location, Reserved, ShmLink};
use crate::wire::{Envelope, MAX_MESSAGE, Wanted};

/// Below this, copying a payload costs less than waiting for its reader to return it.
const LEND_FROM: usize = 2 << 10;
/// With more ranks than cores, that wait lasts until every reader has had a turn.
const LEND_FROM_WHEN_OVERSUBSCRIBED: usize = 32 << 10;

/// How far an attempt at a transfer got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It is done.
    Done,
    /// Nothing was done, because the peer with this number has yet to do its part.
    Waiting(usize),
}

/// A message's other end, and its step among those between the two ranks.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// The peer.
    pub rank: usize,
    /// See [`Key::step`](crate::Key::step).
    pub step: u32,
}

/// Whether peers may read a payload where it lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// They may, until they return the loan.
    MayLend,
    /// It is about to be overwritten.
    Copy,
}

/// Something that a peer must finish reading before the send counts as complete.
#[derive(Clone, Copy, Debug)]
pub struct Loan {
    rank: usize,
    serial: u64,
}

/// One source of a fold.
#[derive(Clone, Copy, Debug)]
pub enum Operand {
    /// This process's memory.
    Local(*const u8),
    /// A message.
    Peer(Target),
    /// A message that is a fold's only operand, and may be written to its destination as it comes.
    /// Every attempt must give the same destination, and leave it alone until the fold is done.
    Copied(Target),
}

/// Room for one transfer's lists, kept so that it allocates nothing.
#[derive(Default)]
pub(super) struct Workspace {
    pub sources: Vec<*const u8>,
    pub senders: Vec<usize>,
    targets: Vec<Target>,
}

// SAFETY: the pointers are followed only within the `fold` call that stored them.
unsafe impl Send for Workspace {}

#[inline(always)]
fn message(envelope: &Envelope, step: u32, len: usize, place: Location) -> Frame {
    Frame::Message { key: envelope.key_at(step), fingerprint: envelope.fingerprint, len, place }
}

impl Endpoint {
    /// Sends `len` bytes at `data` to all of `targets`, or as yet to none. What the caller must
    /// wait for is added to `loans`; all else would survive this process's exit.
    ///
    /// # Safety
    /// The bytes are readable, and with [`Delivery::MayLend`] stay unchanged until the loans are
    /// returned or `context` is closed. `targets` names no rank twice.
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        context: &Context,
        envelope: &Envelope,
        targets: impl Iterator<Item = Target> + Clone,
        payload: (*const u8, usize),
        delivery: Delivery,
        loans: &mut VecDeque<Loan>,
    ) -> Result<Outcome> {
        // SAFETY: the caller's.
        unsafe {
            match self.network {
                None => {
                    self.send_here(context, envelope, targets, (payload, delivery), None, loans)
                }
                Some(_) => {
                    self.send_anywhere(context, envelope, targets, (payload, delivery), None, loans)
                }
            }
        }
    }

    /// # Safety
    /// As for [`send`](Self::send).
    #[inline(never)]
    pub(super) unsafe fn send_anywhere(
        &mut self,
        context: &Context,
        envelope: &Envelope,
        targets: impl Iterator<Item = Target> + Clone,
        (payload, delivery): ((*const u8, usize), Delivery),
        mut staging: Option<&mut Staging>,
        loans: &mut VecDeque<Loan>,
    ) -> Result<Outcome> {
        let mut here = std::mem::take(&mut self.workspace.targets);
        here.clear();
        here.extend(targets.clone().filter(|target| self.network_to(target.rank).is_none()));
        let outcome = match here.is_empty() {
            true => Ok(Outcome::Done),
            // SAFETY: the caller's.
            false => unsafe {
                let (here, slot) = (here.iter().copied(), staging.as_mut().map(|it| &mut it.slot));
                self.send_here(context, envelope, here, (payload, delivery), slot, loans)
            },
        };
        self.workspace.targets = here;
        // The network takes any message at once, so it goes last.
        for Target { rank, step } in targets.filter(|_| matches!(outcome, Ok(Outcome::Done))) {
            if let Some(network) = self.network_to(rank) {
                let copy = staging.as_mut().and_then(|staging| staging.copies.pop());
                // SAFETY: the caller's, since the message counts as a loan until it is written.
                let serial = unsafe {
                    network.send(
                        rank,
                        envelope,
                        step,
                        payload,
                        delivery == Delivery::MayLend,
                        copy,
                    )?
                };
                loans.push_back(Loan { rank, serial });
            }
        }
        outcome
    }

    /// # Safety
    /// As for [`send`](Self::send). The targets are on this server.
    #[inline(always)]
    unsafe fn send_here(
        &mut self,
        context: &Context,
        envelope: &Envelope,
        targets: impl Iterator<Item = Target> + Clone,
        ((data, len), delivery): ((*const u8, usize), Delivery),
        filled: Option<&mut Option<Reserved>>,
        loans: &mut VecDeque<Loan>,
    ) -> Result<Outcome> {
        let mut inline = len <= INLINE_BYTES;
        for Target { rank, .. } in targets.clone() {
            if !self.connect(rank)? {
                return self.wait_for(rank);
            }
            let link = &mut self.peer(rank)?.link;
            if !link.has_room() {
                return self.wait_for(rank);
            }
            inline = inline && link.has_inline_credit();
        }
        if !inline {
            let filled = filled.and_then(Option::take);
            // SAFETY: the caller's, and every link has room.
            unsafe {
                self.lend(context, envelope, targets, ((data, len), delivery), filled, loans)?
            };
            return Ok(Outcome::Done);
        }
        for Target { rank, step } in targets {
            // SAFETY: the link has room and gets one frame, whose payload fits a cell.
            unsafe { self.link(rank)?.push(&message(envelope, step, len, Location::Inline(data))) };
        }
        Ok(Outcome::Done)
    }

    /// Lends the bytes where they lie, or else a copy of them.
    ///
    /// # Safety
    /// As for [`send`](Self::send), and every target's link has room.
    #[inline(never)]
    unsafe fn lend(
        &mut self,
        context: &Context,
        envelope: &Envelope,
        targets: impl Iterator<Item = Target> + Clone,
        ((data, len), delivery): ((*const u8, usize), Delivery),
        filled: Option<Reserved>,
        loans: &mut VecDeque<Loan>,
    ) -> Result<()> {
        assert!(len <= MAX_MESSAGE);
        let (offset, lease, slot) = match self.lendable(data, len, delivery) {
            Some(offset) => (offset, context.lease, None),
            None => {
                let readers = targets.clone().count();
                let (slot, offset) = match filled {
                    Some(reserved) => self.outbox.publish(reserved, readers),
                    // SAFETY: the caller of `send` keeps the bytes readable.
                    None => unsafe { self.outbox.stage(data, len, readers)? },
                };
                (offset, Lease::NONE, Some((slot, len)))
            }
        };
        for Target { rank, step } in targets {
            let (link, around) = &mut self.link_and_around(rank)?;
            let serial = link.note_loan(slot);
            let place =
                Location::Lent(Lent { offset: offset as u64, serial: serial as u32, lease });
            // SAFETY: the link has room, and gets one frame.
            unsafe { link.push(&message(envelope, step, len, place)) };
            if slot.is_none() || !link.is_within_staged_credit(around)? {
                loans.push_back(Loan { rank, serial });
            }
        }
        Ok(())
    }

    /// Whether [`send`](Self::send) would leave these bytes where they are, at no cost.
    #[inline]
    pub fn would_lend(&self, (data, len): (*const u8, usize), delivery: Delivery) -> bool {
        self.lendable(data, len, delivery).is_some()
    }

    #[inline]
    fn lendable(&self, data: *const u8, len: usize, delivery: Delivery) -> Option<usize> {
        let worthwhile =
            len >= if self.oversubscribed { LEND_FROM_WHEN_OVERSUBSCRIBED } else { LEND_FROM };
        self.heap.locate(data, len).filter(|_| worthwhile && delivery == Delivery::MayLend)
    }

    /// Whether a loan has been returned.
    #[inline]
    pub fn reclaim(&mut self, Loan { rank, serial }: Loan) -> Result<Outcome> {
        if let Some(network) = self.network_to(rank) {
            network.write();
            return Ok(if network.is_written(rank, serial)? {
                Outcome::Done
            } else {
                Outcome::Waiting(rank)
            });
        }
        let (link, around) = &mut self.link_and_around(rank)?;
        match link.is_returned(serial, around)? {
            true => Ok(Outcome::Done),
            false => self.wait_for(rank),
        }
    }

    /// Whether `rank` has been told of every loan that we have finished with. Until then, it
    /// would take our exit for a failure.
    #[inline(always)]
    pub fn repay(&mut self, rank: usize) -> Result<Outcome> {
        match &self.peers[rank] {
            Some(peer) if peer.link.owes() || peer.outgoing.is_none() => self.repay_late(rank),
            _ => Ok(Outcome::Done),
        }
    }

    #[cold]
    fn repay_late(&mut self, rank: usize) -> Result<Outcome> {
        let settled = self.peer(rank)?.presence != Presence::Here
            || (self.connect(rank)? && self.link(rank)?.repay());
        Ok(if settled { Outcome::Done } else { Outcome::Waiting(rank) })
    }

    /// Says that the `len` bytes at `into` are to be copied from the `next` message and those after
    /// it, whose steps are `stride` apart and which have `slice` bytes but for the last. Over RDMA,
    /// the peer may then write them there itself. Each is still to be [folded](Self::fold).
    ///
    /// # Safety
    /// The bytes are writable, and nothing else uses a slice until its fold is done or the context
    /// is closed. One of the two happens for every slice.
    #[inline(never)]
    pub unsafe fn expect(
        &mut self,
        envelope: &Envelope,
        (next, stride): (Target, u32),
        (into, len): (*mut u8, usize),
        slice: usize,
    ) -> Result<()> {
        let Some(network) = self.network_to(next.rank) else { return Ok(()) };
        let (first, fingerprint) = (envelope.key_at(next.step), envelope.fingerprint);
        let destination = Destination { first, stride, fingerprint, slice, len };
        // SAFETY: the caller's.
        unsafe { network.expect(next.rank, destination, into) }
    }

    /// Once all `operands` are here, writes `len` bytes at `into` with their reduction, in one
    /// pass and from where they lie. Without a `reduction` it copies the one operand. The number
    /// beside the reducer is as for [`Reducer::fold`]. After an error the bytes are unspecified.
    ///
    /// # Safety
    /// `into` is writable and local operands are readable, for `len` bytes. Each of those is
    /// `into` or does not overlap it. There is an operand, and none names the same rank as another.
    #[inline(always)]
    pub unsafe fn fold(
        &mut self,
        envelope: &Envelope,
        (into, len): (*mut u8, usize),
        operands: impl Iterator<Item = Operand>,
        reduction: Option<(Reducer, Option<u32>)>,
        store: Store,
    ) -> Result<Outcome> {
        // SAFETY: the caller vouches for `into` and the local operands. Each message has `len`
        // bytes, at `into` or apart from it, and its link has not been used since it was found.
        unsafe {
            if let Some(rank) = self.find_all(envelope, (into, len), operands)? {
                return self.wait_for(rank);
            }
            combine((into, len), &self.workspace.sources, reduction, store);
        }
        while let Some(rank) = self.workspace.senders.pop() {
            let finished = match self.network_to(rank) {
                Some(network) => network.finish(rank),
                None => self.link(rank).and_then(ShmLink::finish),
            };
            // SAFETY: the caller keeps `into` writable. What was read may be a lender's later data.
            finished.inspect_err(|_| unsafe { into.write_bytes(0, len) })?;
        }
        Ok(Outcome::Done)
    }

    /// Lists the operands' addresses and senders in the workspace, or gives the first sender whose
    /// message has yet to come.
    ///
    /// # Safety
    /// `into` is writable if an operand is [`Operand::Copied`].
    #[inline(always)]
    pub(super) unsafe fn find_all(
        &mut self,
        envelope: &Envelope,
        (into, len): (*mut u8, usize),
        operands: impl Iterator<Item = Operand>,
    ) -> Result<Option<usize>> {
        if let Some(network) = &mut self.network {
            // Peers should not wait for this round's messages while we work.
            network.write();
        }
        self.workspace.sources.clear();
        self.workspace.senders.clear();
        for operand in operands {
            let source = match operand {
                Operand::Local(source) => source,
                Operand::Peer(Target { rank, step }) | Operand::Copied(Target { rank, step }) => {
                    let wanted = Wanted { envelope, step, len };
                    let found = match self.network_to(rank) {
                        Some(network) => {
                            let lands = matches!(operand, Operand::Copied(_)) && len > 0;
                            // SAFETY: the caller's, and there is no other operand to overlap it.
                            let into =
                                lands.then(|| unsafe { slice::from_raw_parts_mut(into, len) });
                            network.find(rank, &wanted, into)?
                        }
                        None => {
                            let (link, around) = &mut self.link_and_around(rank)?;
                            link.find(&wanted, around)?
                        }
                    };
                    let Some(payload) = found else { return Ok(Some(rank)) };
                    self.workspace.senders.push(rank);
                    payload
                }
            };
            self.workspace.sources.push(source);
        }
        Ok(None)
    }
}

/// # Safety
/// As for [`Reducer::fold`]. Without a `reduction` there is one source.
#[inline(always)]
pub(super) unsafe fn combine(
    (into, len): (*mut u8, usize),
    sources: &[*const u8],
    reduction: Option<(Reducer, Option<u32>)>,
    store: Store,
) {
    // SAFETY: the caller keeps all of them valid for `len` bytes, and equal or apart.
    unsafe {
        match reduction {
            Some((reducer, ranks)) => reducer.fold(into, sources, len, ranks, store),
            None if sources[0] == into.cast_const() => {}
            None => kernel::copy(into, sources[0], len, store),
        }
    }
}
