//! The lock-free protocol of a link: two queues of cells, waking a sleeper, and revoking a loan.
//!
//! The peer's half is mapped read-only, where Rust allows only relaxed loads, so every acquire
//! here is a fence.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::sync::{AtomicU32, UnsafeCell, fence};

pub(super) const CELLS: u32 = if cfg!(all(loom, test)) { 2 } else { 32 };

/// A cell's first word holds the writer's tag above the lap that published it.
const LAP_BITS: u32 = 4;
const LAP_MASK: u32 = (1 << LAP_BITS) - 1;

/// The flag shares a cache line with the start of the body, so a tiny message costs one transfer.
#[repr(C, align(128))]
struct Cell<B> {
    flag: AtomicU32,
    body: UnsafeCell<B>,
}

#[repr(C, align(128))]
pub(super) struct Line<T>(pub T);

/// All that one end of a link writes. It starts as zeroes.
#[repr(C)]
pub(super) struct Half<B> {
    /// How many of the peer's cells this end has finished with, and how many of their payloads it
    /// has had to keep because nothing asked for them yet.
    progress: Line<[AtomicU32; 2]>,
    /// Counts this end's naps.
    nap: Line<AtomicU32>,
    /// Where its owner has mapped this, and a random number. Whoever finds the same at that address
    /// of a process has found the owner, and not a later process with its id.
    pub seal: Line<[AtomicU32; 4]>,
    cells: [Cell<B>; CELLS as usize],
}

/// One end's private view of the link.
#[derive(Default)]
pub(super) struct Ring {
    sent: u32,
    taken: u32,
    /// The peer's `progress` when last read, which is only when it matters: the line is remote.
    peer_taken: u32,
    peer_kept: u32,
    /// The peer's latest nap that this end has ended.
    peer_nap: u32,
}

#[inline]
fn lap(position: u32) -> u32 {
    (position / CELLS + 1) & LAP_MASK
}

impl Ring {
    /// Whether [`push`](Self::push) may be called. `theirs` is unknown until the peer answers.
    #[inline]
    pub fn has_room<B>(&mut self, theirs: Option<&Half<B>>) -> bool {
        if self.cells_out() >= CELLS
            && let Some(theirs) = theirs
        {
            self.refresh(theirs);
        }
        self.cells_out() < CELLS
    }

    /// How many cells the peer had yet to finish with at the last refresh.
    #[inline]
    pub fn cells_out(&self) -> u32 {
        self.sent.wrapping_sub(self.peer_taken)
    }

    /// The numbers of the next cells to push and to pop.
    #[inline]
    pub fn positions(&self) -> (u32, u32) {
        (self.sent, self.taken)
    }

    /// Where the cell lies that is pushed next.
    #[inline]
    pub fn next_cell<B>(&self, ours: &Half<B>) -> *const u8 {
        std::ptr::from_ref(&ours.cells[(self.sent % CELLS) as usize]).cast()
    }

    #[inline]
    pub fn refresh<B>(&mut self, theirs: &Half<B>) {
        let [taken, kept] = &theirs.progress.0;
        (self.peer_taken, self.peer_kept) = (taken.load(Relaxed), kept.load(Relaxed));
        // Pairs with the release in `pop`: the peer has read the cells that we now overwrite.
        fence(Acquire);
    }

    /// How many payloads the peer was keeping at the last refresh.
    #[inline]
    pub fn peer_kept(&self) -> u32 {
        self.peer_kept
    }

    /// Publishes a cell. `tag` has 28 bits.
    #[inline]
    pub fn push<B>(&mut self, ours: &Half<B>, tag: u32, write: impl FnOnce(*mut B)) {
        debug_assert!(self.cells_out() < CELLS);
        let cell = &ours.cells[(self.sent % CELLS) as usize];
        cell.body.with_mut(write);
        cell.flag.store(tag << LAP_BITS | lap(self.sent), Release);
        self.sent = self.sent.wrapping_add(1);
    }

    /// The tag and body of the peer's next cell, which stay as they are until [`pop`](Self::pop).
    #[inline]
    pub fn peek<'a, B>(&self, theirs: &'a Half<B>) -> Option<(u32, &'a UnsafeCell<B>)> {
        let cell = &theirs.cells[(self.taken % CELLS) as usize];
        let flag = cell.flag.load(Relaxed);
        if flag & LAP_MASK != lap(self.taken) {
            return None;
        }
        // Pairs with the release in `push`.
        fence(Acquire);
        Some((flag >> LAP_BITS, &cell.body))
    }

    #[inline]
    pub fn pop<B>(&mut self, ours: &Half<B>) {
        self.taken = self.taken.wrapping_add(1);
        ours.progress.0[0].store(self.taken, Release);
    }

    /// Whether the peer must be woken to notice our pushes and pops. True once for each nap.
    /// Call [`order_wakeups`] between those and this.
    #[inline]
    pub fn must_wake<B>(&mut self, theirs: &Half<B>) -> bool {
        let nap = theirs.nap.0.load(Relaxed);
        std::mem::replace(&mut self.peer_nap, nap) != nap
    }
}

impl<B> Half<B> {
    pub fn report_kept(&self, payloads: u32) {
        self.progress.0[1].store(payloads, Relaxed);
    }

    /// Asks to be woken. Call [`order_wakeups`] and look at the link once more before sleeping.
    pub fn announce_nap(&self) {
        self.nap.0.store(self.nap.0.load(Relaxed).wrapping_add(1), Relaxed);
    }
}

/// With one of these on each side, either the sleeper sees the news or its peer sees the nap.
#[inline]
pub(crate) fn order_wakeups() {
    fence(SeqCst);
}

/// A word that holds a token for as long as its owner's lent buffers may be trusted.
#[repr(transparent)]
pub(super) struct Promise(AtomicU32);

impl Promise {
    pub fn make(&self, token: u32) {
        self.0.store(token, Relaxed);
    }

    /// Call before the buffers are written again.
    pub fn revoke(&self) {
        self.0.store(0, Relaxed);
        // Pairs with the fence in `held`: whoever sees a later write sees this one.
        fence(Release);
    }

    /// Whether all that was read from the buffers so far is what their owner lent.
    #[inline]
    pub fn held(&self, token: u32) -> bool {
        fence(Acquire);
        self.0.load(Relaxed) == token
    }
}

#[cfg(all(loom, test))]
mod models;

#[cfg(not(loom))]
#[test]
fn the_layout_is_as_recorded() {
    use std::mem::offset_of;

    use super::frame::Body;
    let fields = [
        ("progress", offset_of!(Half<Body>, progress)),
        ("nap", offset_of!(Half<Body>, nap)),
        ("seal", offset_of!(Half<Body>, seal)),
        ("cells", offset_of!(Half<Body>, cells)),
        ("a cell's body", offset_of!(Cell<Body>, body)),
        ("the size of a cell", size_of::<Cell<Body>>()),
        ("the size of a half", size_of::<Half<Body>>()),
        ("the distance between halves", super::outbox::HALF_BYTES),
        ("the first spill", super::half::SPILL_AREA),
        ("the spills", super::half::SPILLS as usize),
        ("the bits of a lap", LAP_BITS as usize),
    ];
    test_golden::bytes("shm-ring", fields.map(|(it, at)| (it, (at as u32).to_be_bytes().into())));
}
