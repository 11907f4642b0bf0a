//! Folds and staged sends in three phases, of which the middle one needs no endpoint. So a thread
//! can release the endpoint's lock while it reduces or copies.
//!
//! The caller keeps a [`Fold`] and a [`Staging`], and uses them again and again, so that they stop
//! allocating.

use std::collections::VecDeque;

use super::transfer::combine;
use super::{Context, Delivery, Endpoint, Link, Loan, Operand, Outcome, Target};
use crate::error::Result;
use crate::kernel::{Reducer, Store};
use crate::link::net::channel::Payload;
use crate::link::shm;
use crate::wire::{Envelope, MAX_MESSAGE};

/// A fold between [`Endpoint::start_fold`] and [`Endpoint::finish_fold`], or else empty.
///
/// It owns the messages that it reads. They stay readable whatever happens to the endpoint, even
/// if their context is closed or their sender exits.
#[derive(Default)]
pub struct Fold {
    task: Option<Task>,
    sources: Vec<*const u8>,
    messages: Vec<(usize, Link<shm::Taken, Payload>)>,
}

#[derive(Clone, Copy)]
struct Task {
    into: (*mut u8, usize),
    reduction: Option<(Reducer, Option<u32>)>,
    store: Store,
}

// SAFETY: its pointers are into its own messages, or into memory that the caller of `start_fold`
// keeps valid for any thread.
unsafe impl Send for Fold {}

impl Fold {
    /// Reduces or copies.
    ///
    /// # Safety
    /// It is called at most once for each start, since the destination may be an operand.
    pub unsafe fn run(&mut self) {
        if let Some(Task { into, reduction, store }) = self.task {
            // SAFETY: `messages` keeps the peers' operands alive, and the caller of `start_fold`
            // the rest.
            unsafe { combine(into, &self.sources, &reduction, store) };
        }
    }
}

/// The copies that one send needs, between [`Endpoint::start_send`] and the end of
/// [`Endpoint::finish_send`], or else empty.
#[derive(Default)]
pub struct Staging {
    source: Option<((*const u8, usize), Delivery)>,
    /// One for all the targets on this server, and one for each of the others.
    pub(super) slot: Option<shm::Reserved>,
    pub(super) copies: Vec<Payload>,
    twin: Option<(*mut u8, Store)>,
}

// SAFETY: the caller of `fill` and `finish_send` keeps the source valid for its own thread, and
// a reserved slot holds its mapping.
unsafe impl Send for Staging {}

impl Staging {
    /// Whether a send has been started, and neither finished nor cancelled.
    pub fn is_started(&self) -> bool {
        self.source.is_some()
    }

    /// Has [`fill`](Self::fill) copy the payload to `twin` as well, in the same pass, if that suits.
    /// Tells whether it will.
    pub fn add_twin(&mut self, twin: (*mut u8, Store)) -> bool {
        self.twin = self.slot.as_ref().filter(|slot| slot.suits_twin()).map(|_| twin);
        self.twin.is_some()
    }

    /// Makes the copies.
    ///
    /// # Safety
    /// The payload that was given to [`Endpoint::start_send`] is readable. A twin is writable for
    /// as many bytes, and lies apart from it.
    pub unsafe fn fill(&mut self) {
        let Some(((data, len), _)) = self.source else { return };
        // SAFETY: the caller keeps `len` bytes at `data` readable, and `start_send` reserved each
        // place for that many.
        unsafe {
            self.slot.iter_mut().for_each(|slot| slot.fill((data, len), self.twin));
            self.copies.iter_mut().for_each(|it| it.as_mut_ptr().copy_from(data, len));
        }
    }
}

impl Endpoint {
    /// As [`fold`](Self::fold), but only takes the messages into the empty `fold`. After
    /// [`Outcome::Done`], [run](Fold::run) it and [finish](Self::finish_fold) it. Otherwise it is
    /// still empty.
    ///
    /// # Safety
    /// As for [`fold`](Self::fold), until it is finished, even if the context is closed first.
    pub unsafe fn start_fold(
        &mut self,
        fold: &mut Fold,
        envelope: &Envelope,
        into: (*mut u8, usize),
        operands: impl Iterator<Item = Operand>,
        reduction: Option<(Reducer, Option<u32>)>,
        store: Store,
    ) -> Result<Outcome> {
        assert!(fold.task.is_none());
        // SAFETY: the caller keeps `into` writable, as `fold` asks.
        if let Some(rank) = unsafe { self.find_all(envelope, into, operands)? } {
            return self.wait_for(rank);
        }
        std::mem::swap(&mut fold.sources, &mut self.workspace.sources);
        while let Some(rank) = self.workspace.senders.pop() {
            let taken = match self.link(rank)? {
                Link::Shm((link, _)) => Some(Link::Shm(link.take(&mut fold.sources, into.1))),
                Link::Net((link, network)) => link.take(network).map(Link::Net),
            };
            fold.messages.extend(taken.map(|taken| (rank, taken)));
        }
        fold.task = Some(Task { into, reduction, store });
        Ok(Outcome::Done)
    }

    /// Returns a fold's messages to their senders, and empties it, whether it has run or not. If a
    /// sender has revoked its loan, this wipes the destination and fails.
    pub fn finish_fold(&mut self, fold: &mut Fold) -> Result<()> {
        let Some(Task { into: (into, len), .. }) = fold.task.take() else { return Ok(()) };
        let mut result = Ok(());
        for (rank, taken) in fold.messages.drain(..) {
            match (self.link(rank)?, taken) {
                (Link::Shm((link, _)), Link::Shm(taken)) => {
                    result = result.and(link.release(taken))
                }
                (Link::Net((link, network)), Link::Net(payload)) => {
                    link.channel.free(payload, &mut network.shared.pool);
                }
                _ => unreachable!("a link never changes its kind"),
            }
        }
        // SAFETY: the caller of `start_fold` keeps the destination writable until now.
        result.inspect_err(|_| unsafe { into.write_bytes(0, len) })
    }

    /// Reserves room in the empty `staging` for the copies that [`send`](Self::send) would make,
    /// and tells whether there are any. If so, [fill](Staging::fill) it, and then
    /// [finish](Self::finish_send) or [cancel](Self::cancel_send) it. If not, just `send`.
    pub fn start_send(
        &mut self,
        staging: &mut Staging,
        targets: impl Iterator<Item = Target> + Clone,
        payload @ (_, len): (*const u8, usize),
        delivery: Delivery,
    ) -> Result<bool> {
        assert!(!staging.is_started() && len <= MAX_MESSAGE);
        if len <= shm::INLINE_BYTES {
            return Ok(false);
        }
        if targets.clone().any(|target| !self.is_remote(target.rank))
            && !self.would_lend(payload, delivery)
        {
            staging.slot = Some(self.local.outbox.reserve(len, self.may_pull(len, delivery))?);
        }
        for Target { rank, .. } in targets.filter(|_| delivery == Delivery::Copy) {
            staging.copies.extend(self.is_remote(rank).then(|| self.network.shared.pool.take(len)));
        }
        let has_copies = staging.slot.is_some() || !staging.copies.is_empty();
        staging.source = has_copies.then_some((payload, delivery));
        Ok(has_copies)
    }

    /// As [`send`](Self::send), with the copies in `staging`. After [`Outcome::Waiting`] they are
    /// kept for the next attempt. After anything else it is empty.
    ///
    /// # Safety
    /// As for [`send`](Self::send), with the payload, the delivery and the `targets` that
    /// [`start_send`](Self::start_send) had. The staging has been filled.
    pub unsafe fn finish_send(
        &mut self,
        staging: &mut Staging,
        context: &Context,
        envelope: &Envelope,
        targets: impl Iterator<Item = Target> + Clone,
        loans: &mut VecDeque<Loan>,
    ) -> Result<Outcome> {
        let source = staging.source.expect("the send has been started");
        // SAFETY: the caller answers for the payload as `send` asks, and has filled the staging.
        let outcome =
            unsafe { self.send_staged(context, envelope, targets, source, Some(staging), loans) };
        if !matches!(outcome, Ok(Outcome::Waiting(_))) {
            self.cancel_send(staging);
        }
        outcome
    }

    /// Frees what `staging` has reserved, if anything.
    pub fn cancel_send(&mut self, staging: &mut Staging) {
        if let Some(reserved) = staging.slot.take() {
            let (slot, _) = self.local.outbox.publish(reserved, 1);
            self.local.outbox.release(slot, 0);
        }
        staging.copies.clear();
        (staging.source, staging.twin) = (None, None);
    }
}
