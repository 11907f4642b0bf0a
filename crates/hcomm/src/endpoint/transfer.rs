//! The data plane's two tasks: sending one payload to some peers, and folding several into one.

use std::collections::VecDeque;

use super::{Context, Endpoint, Link, Staging};
use crate::error::Result;
use crate::kernel::{self, Reducer, Store};
use crate::link::net::channel::{Bytes, Sought};
use crate::link::net::rail::rdma::Destination;
use crate::link::shm::{CELL_BYTES, Collateral, INLINE_BYTES, Lease, Lent, Presence, Reserved};
use crate::sys::span::{Span, SpanMut};
use crate::wire::{Envelope, MAX_MESSAGE, Wanted};

/// Below this, sending a payload inline costs less than waiting for its reader to return it.
pub(super) const LEND_FROM: usize = 3 << 10;
/// With more ranks than cores, that wait lasts until every reader has had a turn.
const LEND_FROM_WHEN_OVERSUBSCRIBED: usize = 48 << 10;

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
    /// They may also pull it from private memory, where that is faster than a copy. Each takes it
    /// as [`Operand::Copied`], and is sure to ask for it.
    MayPull,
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
}

// SAFETY: `fold` follows the pointers only within the call that stored them, and `start_fold`
// hands them to a `Fold`.
unsafe impl Send for Workspace {}

impl Endpoint {
    /// Sends `len` bytes at `data` to all of `targets`, or as yet to none. What the caller must
    /// wait for is added to `loans`; all else would survive this process's exit.
    ///
    /// # Safety
    /// The bytes are readable, and but for [`Delivery::Copy`] stay unchanged until the loans are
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
        // SAFETY: the caller keeps the bytes readable and lent ones unchanged, and names no rank twice.
        unsafe { self.send_staged(context, envelope, targets, (payload, delivery), None, loans) }
    }

    /// # Safety
    /// As for [`send`](Self::send). A `staging` has been filled with this payload.
    #[inline(always)]
    pub(super) unsafe fn send_staged(
        &mut self,
        context: &Context,
        envelope: &Envelope,
        targets: impl Iterator<Item = Target> + Clone,
        source @ (payload, _): ((*const u8, usize), Delivery),
        mut staging: Option<&mut Staging>,
        loans: &mut VecDeque<Loan>,
    ) -> Result<Outcome> {
        let (mut inline, mut has_remote) = (fits_inline(payload.1, targets.clone()), false);
        inline &= payload.1 < LEND_FROM || !self.would_lend(payload, source.1);
        for Target { rank, .. } in targets.clone() {
            let Link::Shm((link, local)) = self.link(rank)? else {
                has_remote = true;
                continue;
            };
            if !link.sockets.connect(local)? || !link.has_room() {
                return self.wait_for(rank);
            }
            inline = inline && link.takes_inline(payload.1);
        }
        if inline {
            for Target { rank, step } in targets.clone() {
                if let Some(Link::Shm(link)) = &mut self.links[rank] {
                    // SAFETY: the loop above found room, and that the payload fits. The caller
                    // keeps it readable, and names this link once.
                    unsafe { link.send_inline((envelope, step), payload) };
                }
            }
        } else {
            let filled = staging.as_mut().and_then(|staging| staging.slot.take());
            // SAFETY: the loop above found room, and the caller keeps lent bytes unchanged.
            unsafe { self.lend(context, envelope, targets.clone(), source, filled, loans)? };
        }
        // The network takes any message at once, so it goes last.
        if has_remote {
            // SAFETY: the caller keeps the bytes unchanged until the loans that this adds are back.
            unsafe { self.send_remote(envelope, targets, source, staging, loans)? };
        }
        Ok(Outcome::Done)
    }

    /// Lends the bytes where they lie, or else a copy of them, to the targets on this server.
    ///
    /// # Safety
    /// As for [`send`](Self::send), and their links have room.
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
        let lendable = filled.is_none().then(|| self.lendable(data, len, delivery)).flatten();
        let (offset, lease, staged) = match lendable {
            Some(offset) => (offset, context.lease, None),
            None => {
                let readers = targets.clone().filter(|it| !self.is_remote(it.rank)).count();
                let may_pull = self.may_pull(len, delivery);
                let (slot, offset) = match filled {
                    _ if readers == 0 => return Ok(()),
                    Some(reserved) => self.local.outbox.publish(reserved, readers),
                    // SAFETY: the caller of `send` keeps the bytes readable.
                    None => unsafe { self.local.outbox.stage((data, len), may_pull, readers)? },
                };
                (offset, Lease::NONE, Some(Collateral::Staged(slot, len)))
            }
        };
        let is_private = offset >= Lent::PRIVATE;
        if is_private {
            self.local.outbox.count_pull(len);
        }
        for Target { rank, step } in targets {
            let Link::Shm((link, local)) = self.link(rank)? else { continue };
            let collateral = match staged {
                Some(staged) => staged,
                None if is_private => Collateral::Private {
                    envelope: Envelope { key: envelope.key_at(step), ..*envelope },
                    address: data.expose_provenance(),
                    len,
                },
                None => Collateral::Heap,
            };
            let terms = (lease, collateral);
            // SAFETY: the caller has found room, names this link once, and keeps lent bytes readable.
            let serial = unsafe { link.lend((envelope, step), (offset, len), terms, local)? };
            if let Some(serial) = serial {
                loans.push_back(Loan { rank, serial });
            }
        }
        Ok(())
    }

    /// Queues the bytes, or a copy of them, for each target on another server.
    ///
    /// # Safety
    /// As for [`send`](Self::send).
    #[inline(never)]
    unsafe fn send_remote(
        &mut self,
        envelope: &Envelope,
        targets: impl Iterator<Item = Target>,
        ((data, len), delivery): ((*const u8, usize), Delivery),
        mut staging: Option<&mut Staging>,
        loans: &mut VecDeque<Loan>,
    ) -> Result<()> {
        // SAFETY: the caller keeps lent bytes readable until the loan is back or the context is
        // closed, and a link drops the span by then. Others are copied in this call.
        let span = unsafe { Span::new(data, len) };
        for Target { rank, step } in targets {
            let Link::Net((link, network)) = self.link(rank)? else { continue };
            let bytes = match staging.as_mut().and_then(|staging| staging.copies.pop()) {
                Some(copy) => Bytes::Owned(copy),
                None if delivery != Delivery::Copy => Bytes::Lent(span),
                None => Bytes::Owned(network.shared.pool.copy(span)),
            };
            loans.push_back(Loan { rank, serial: link.send((envelope, step), bytes, network)? });
        }
        Ok(())
    }

    /// Whether [`send`](Self::send) would leave these bytes where they are, at no cost.
    #[inline]
    pub fn would_lend(&self, (data, len): (*const u8, usize), delivery: Delivery) -> bool {
        self.lendable(data, len, delivery).is_some()
    }

    /// The [offset](Lent::offset) at which they would be lent.
    #[inline]
    fn lendable(&self, data: *const u8, len: usize, delivery: Delivery) -> Option<u64> {
        if delivery == Delivery::Copy || !self.is_worth_a_wait(len) {
            return None;
        }
        let pulls = || self.may_pull(len, delivery) && self.local.outbox.prefers_pull(len);
        match self.local.heap.locate(data, len) {
            Some(offset) => Some(offset as u64),
            None => pulls().then(|| Lent::PRIVATE | Lent::TIMED | data.addr() as u64),
        }
    }

    #[inline]
    pub(super) fn may_pull(&self, len: usize, delivery: Delivery) -> bool {
        delivery == Delivery::MayPull && self.is_worth_a_wait(len)
    }

    #[inline]
    fn is_worth_a_wait(&self, len: usize) -> bool {
        len >= if self.oversubscribed { LEND_FROM_WHEN_OVERSUBSCRIBED } else { LEND_FROM }
    }

    /// Whether a loan has been returned.
    #[inline]
    pub fn reclaim(&mut self, Loan { rank, serial }: Loan) -> Result<Outcome> {
        if let Some(Link::Net(link)) = &self.links[rank] {
            // What this end owes the peer can then ride on its next message.
            if link.channel.is_acknowledged(serial) {
                return Ok(Outcome::Done);
            }
            self.write_remote();
        }
        let is_back = match self.link(rank)? {
            Link::Shm((link, local)) => link.is_returned(serial, local)?,
            Link::Net((link, network)) => link.reclaim(serial, network)?,
        };
        if is_back { Ok(Outcome::Done) } else { self.wait_for(rank) }
    }

    /// Whether `rank` has been told of every loan that we have finished with. Until then, it
    /// would take our exit for a failure.
    #[inline(always)]
    pub fn repay(&mut self, rank: usize) -> Result<Outcome> {
        match &self.links[rank] {
            Some(Link::Shm(link))
                if link.owes() || link.sockets.presence != Presence::Connected =>
            {
                self.repay_late(rank)
            }
            _ => Ok(Outcome::Done),
        }
    }

    #[cold]
    fn repay_late(&mut self, rank: usize) -> Result<Outcome> {
        let Link::Shm((link, local)) = self.link(rank)? else { return Ok(Outcome::Done) };
        let settled = matches!(link.sockets.presence, Presence::Exiting | Presence::Exited)
            || (link.sockets.connect(local)? && link.repay());
        Ok(if settled { Outcome::Done } else { Outcome::Waiting(rank) })
    }

    /// Says that the `len` bytes at `into` are to be copied from the `next` message and those after
    /// it, whose steps are `stride` apart and which have `piece` bytes but for the last. Over RDMA,
    /// the peer may then write them there itself. Each is still to be [folded](Self::fold).
    ///
    /// # Safety
    /// The bytes are writable, and nothing else uses a piece until its fold is done or the context
    /// is closed. One of the two happens for every piece.
    #[inline(never)]
    pub unsafe fn expect(
        &mut self,
        envelope: &Envelope,
        (next, stride): (Target, u32),
        (into, len): (*mut u8, usize),
        piece: usize,
    ) -> Result<()> {
        if self.network.adapter.is_ok()
            && let Link::Net((link, network)) = self.link(next.rank)?
        {
            let (first, fingerprint) = (envelope.key_at(next.step), envelope.fingerprint);
            let destination = Destination { first, stride, fingerprint, piece, len };
            // SAFETY: the caller leaves each piece to the peer until its fold or the context's end.
            unsafe { link.expect(destination, into, network) };
        }
        Ok(())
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
            combine((into, len), &self.workspace.sources, &reduction, store);
        }
        while let Some(rank) = self.workspace.senders.pop() {
            let finished = match self.link(rank)? {
                Link::Shm((link, _)) => link.finish(),
                Link::Net((link, network)) => {
                    link.finish(network);
                    Ok(())
                }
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
        if self.network.is_in_use {
            // Peers should not wait for this round's messages while we work.
            self.write_remote();
        }
        self.workspace.sources.clear();
        self.workspace.senders.clear();
        for operand in operands {
            let source = match operand {
                Operand::Local(source) => source,
                Operand::Peer(Target { rank, step }) | Operand::Copied(Target { rank, step }) => {
                    let wanted = Wanted { envelope, step, len };
                    let lands = matches!(operand, Operand::Copied(_));
                    // SAFETY: the caller keeps `into` writable during this call, and no link keeps
                    // a span of it.
                    let destination = lands.then(|| unsafe { SpanMut::new(into, len) });
                    let found = match self.link(rank)? {
                        Link::Shm((link, local)) => link.find(&wanted, destination, local)?,
                        Link::Net((link, network)) => {
                            link.find(&Sought { wanted, destination }, network)?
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

/// For several readers, one slot costs less than a spill for each.
#[inline(always)]
pub(super) fn fits_inline(len: usize, mut targets: impl Iterator<Item = Target>) -> bool {
    len <= CELL_BYTES || len <= INLINE_BYTES && targets.nth(1).is_none()
}

/// # Safety
/// As for [`Reducer::fold`]. Without a `reduction` there is one source.
#[inline(always)]
pub(super) unsafe fn combine(
    (into, len): (*mut u8, usize),
    sources: &[*const u8],
    reduction: &Option<(Reducer, Option<u32>)>,
    store: Store,
) {
    // SAFETY: the caller keeps all of them valid for `len` bytes, and equal or apart.
    unsafe {
        match reduction {
            Some((reducer, ranks)) => reducer.fold(into, sources, len, *ranks, store),
            None if sources[0] == into.cast_const() => {}
            None => kernel::copy(into, sources[0], len, store),
        }
    }
}
