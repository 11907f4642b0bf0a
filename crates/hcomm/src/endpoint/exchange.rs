//! One round of inline messages within a server, laid out once so that repeating it costs little.
//!
//! It does the same as a [send](Endpoint::send) for each payload and a [fold](Endpoint::fold) for
//! each result. It does all of either kind or none, and leaves to those whatever is not simple.

use std::ops::Range;
use std::slice::{from_mut, from_ref};

use super::transfer::{LEND_FROM, combine, fits_inline};
use super::{Endpoint, Link, Target};
use crate::kernel::{Reducer, Store};
use crate::link::shm::{Head, INLINE_BYTES, Local, ShmLink, order_wakeups};
use crate::wire::{Envelope, Wanted};

/// A place in one of a call's two buffers, wherever those lie.
#[derive(Clone, Copy, Default)]
pub struct Place {
    /// Otherwise it is in the input.
    pub is_output: bool,
    /// In bytes.
    pub offset: usize,
}

/// One source of a fold.
#[derive(Clone, Copy)]
pub enum Term {
    /// This process's memory.
    Local(Place),
    /// A message.
    Peer(Target),
}

/// Sends and folds, all of one length. Laying out another reuses its room.
#[derive(Default)]
pub struct Exchange {
    len: usize,
    peers: Vec<Peer>,
    folds: Vec<Fold>,
    /// Those of all folds, filled in by each run.
    sources: Vec<*const u8>,
}

// SAFETY: a run follows only the pointers that it has stored itself.
unsafe impl Send for Exchange {}

/// Each message with its step.
struct Peer {
    rank: usize,
    /// Found anew by each run.
    link: *mut ShmLink,
    send: Option<(u32, Place)>,
    /// With its index among the sources.
    receive: Option<(u32, usize)>,
}

struct Fold {
    into: Place,
    sources: Range<usize>,
    /// With its index among the fold's own sources.
    local: Option<(usize, Place)>,
    reduction: Option<(Reducer, Option<u32>)>,
}

impl Place {
    #[inline(always)]
    fn within(self, buffers: &[*mut u8; 2]) -> *mut u8 {
        buffers[usize::from(self.is_output)].wrapping_add(self.offset)
    }
}

impl Exchange {
    /// Starts laying out one of `len` bytes. Here and below, `None` means that it is not simple
    /// enough, and must not be run.
    pub fn reset(&mut self, len: usize) -> Option<()> {
        self.len = len;
        self.peers.clear();
        self.folds.clear();
        self.sources.clear();
        (len <= INLINE_BYTES).then_some(())
    }

    /// Adds a send. Each peer may get one.
    pub fn send(
        &mut self,
        from: Place,
        mut targets: impl Iterator<Item = Target> + Clone,
    ) -> Option<()> {
        let is_inline = fits_inline(self.len, targets.clone());
        let is_first = |Target { rank, step }| self.peer(rank).send.replace((step, from)).is_none();
        (is_inline && targets.all(is_first)).then_some(())
    }

    /// Adds a fold of at least one term, of which one may be local. Each peer may give one term.
    pub fn fold(
        &mut self,
        into: Place,
        terms: impl Iterator<Item = Term>,
        reduction: Option<(Reducer, Option<u32>)>,
    ) -> Option<()> {
        let (first, mut local) = (self.sources.len(), None);
        for (index, term) in terms.enumerate() {
            let is_first = match term {
                Term::Local(place) => local.replace((index, place)).is_none(),
                Term::Peer(Target { rank, step }) => {
                    self.peer(rank).receive.replace((step, first + index)).is_none()
                }
            };
            is_first.then(|| self.sources.push(std::ptr::null()))?;
        }
        self.folds.push(Fold { into, sources: first..self.sources.len(), local, reduction });
        Some(())
    }

    fn peer(&mut self, rank: usize) -> &mut Peer {
        let index = self.peers.iter().position(|peer| peer.rank == rank).unwrap_or_else(|| {
            self.peers.push(Peer { rank, link: std::ptr::null_mut(), send: None, receive: None });
            self.peers.len() - 1
        });
        &mut self.peers[index]
    }
}

/// How far an exchange has got.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reached {
    /// A link was not ready, or the payloads are better lent.
    Nothing,
    /// The sends are done, but a message was late, or not the next on its link.
    Folds,
    /// All is done, and [flushed](Endpoint::flush).
    End,
}

impl Endpoint {
    /// Runs an exchange on these `buffers`. `meanwhile` is called while its messages are on their
    /// way, if it gets that far. Each look for one that has yet to come uses up one of `spins`,
    /// and where ranks share cores is followed by a yield.
    ///
    /// # Safety
    /// Each step of laying it out has succeeded. Its places are as [`send`](Self::send) and
    /// [`fold`](Self::fold) need them.
    #[inline(always)]
    pub unsafe fn exchange(
        &mut self,
        Exchange { len, peers, folds, sources }: &mut Exchange,
        (envelope, buffers): (&Envelope, &[*mut u8; 2]),
        spins: &mut usize,
        meanwhile: impl FnOnce(),
    ) -> Reached {
        let run = Run { len: *len, envelope, buffers, sources };
        // SAFETY: the caller vouches for the places.
        unsafe {
            match (&mut peers[..], &folds[..]) {
                // The same code, compiled without its loops.
                ([peer], [fold]) => {
                    run.on(self, (from_mut(peer), from_ref(fold)), spins, meanwhile)
                }
                lists => run.on(self, lists, spins, meanwhile),
            }
        }
    }
}

struct Run<'a> {
    len: usize,
    envelope: &'a Envelope,
    buffers: &'a [*mut u8; 2],
    sources: &'a mut [*const u8],
}

impl Run<'_> {
    /// # Safety
    /// As for [`Endpoint::exchange`].
    #[inline(always)]
    unsafe fn on(
        self,
        Endpoint { links, local, oversubscribed, .. }: &mut Endpoint,
        (peers, folds): (&mut [Peer], &[Fold]),
        spins: &mut usize,
        meanwhile: impl FnOnce(),
    ) -> Reached {
        let Self { len, envelope, buffers, sources } = self;
        if len >= LEND_FROM && local.heap.locate(buffers[0], 1).is_some() {
            return Reached::Nothing;
        }
        for peer in &mut *peers {
            let Some(Some(Link::Shm(link))) = links.get_mut(peer.rank) else {
                return Reached::Nothing;
            };
            if !link.takes_inline(len) {
                return Reached::Nothing;
            }
            peer.link = &raw mut **link;
        }
        // SAFETY: each peer has a link of its own, which from here on is reached only so. It takes
        // one payload, which `reset` has seen to fit. The caller vouches for the places, and each
        // other source is a message of `len` bytes, which stays until it is popped.
        unsafe {
            for &Peer { link, send, .. } in &*peers {
                if let Some((step, from)) = send {
                    (*link).send_inline((envelope, step), (from.within(buffers), len));
                }
            }
            meanwhile();
            for &Peer { link, receive, .. } in &*peers {
                if let Some((step, index)) = receive {
                    let wanted = Wanted { envelope, step, len };
                    let found = match (*link).find_inline(&wanted) {
                        Head::Wanted(payload) => Some(payload),
                        _ => wait((link, peers), &wanted, (spins, *oversubscribed), local),
                    };
                    let Some(payload) = found else {
                        peers.iter().for_each(|peer| (*peer.link).list(local));
                        return Reached::Folds;
                    };
                    sources[index] = payload;
                }
            }
            for fold in folds {
                let sources = &mut sources[fold.sources.clone()];
                if let Some((index, place)) = fold.local {
                    sources[index] = place.within(buffers);
                }
                combine((fold.into.within(buffers), len), sources, &fold.reduction, Store::Cached);
            }
            for &Peer { link, receive, .. } in &*peers {
                if receive.is_some() {
                    (*link).pop();
                }
                order_wakeups();
                (*link).flush(local);
            }
        }
        Reached::End
    }
}

/// The payload of the wanted message, if that is the next on its link and comes in time.
///
/// # Safety
/// The links are as [`Run::on`] has found them.
#[inline(never)]
unsafe fn wait(
    (link, peers): (*const ShmLink, &[Peer]),
    wanted: &Wanted<'_>,
    (spins, yields): (&mut usize, bool),
    local: &Local,
) -> Option<*const u8> {
    // SAFETY: the caller vouches for the links, and no reference to one outlives its statement.
    unsafe {
        if yields {
            order_wakeups();
            peers.iter().for_each(|peer| (*peer.link).flush(local));
        }
        loop {
            match (*link).find_inline(wanted) {
                Head::Wanted(payload) => return Some(payload),
                Head::Empty => *spins = spins.checked_sub(1)?,
                Head::Other => return None,
            }
            if yields { std::thread::yield_now() } else { std::hint::spin_loop() }
        }
    }
}
