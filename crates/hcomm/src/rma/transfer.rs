//! Copying and reducing, a part at a time.

use super::{Advance, Carrier, Channels, Cursor};
use crate::error::{Error, Result};
use crate::kernel::{self, DataType, Reducer, Reduction, Store};
use crate::memory::Locked;
use crate::{MAX_MESSAGE, Outcome};

/// One end of a transfer, from [`Channels::locate`].
#[derive(Clone, Copy, Debug)]
pub struct TransferEnd {
    pub(super) start: *mut u8,
    /// Whose window it lies in, if in any.
    pub owner: Option<usize>,
    /// Whether that is on another server.
    pub is_far: bool,
}

/// Sets `into` to `from`, or to their reduction.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Transfer {
    pub from: TransferEnd,
    pub into: TransferEnd,
    pub len: usize,
    pub reduction: Option<(DataType, Reduction)>,
}

// SAFETY: only `Channels::transfer` and `Part::run` follow its pointers, and their callers keep the
// memory valid on whichever thread.
unsafe impl Send for Transfer {}

impl Transfer {
    /// Whether this and the `next` copy one source, into a window and elsewhere, and so can be one
    /// pass. An operator often keeps what it also offers to its peers.
    pub fn has_twin(&self, next: &Self) -> bool {
        let is_plain = |it: &Self| {
            let is_near = !it.from.is_far && !it.into.is_far;
            is_near && it.reduction.is_none() && it.from.start != it.into.start
        };
        (self.from.start, self.len) == (next.from.start, next.len)
            && self.into.owner.is_some() != next.into.owner.is_some()
            && is_plain(self)
            && is_plain(next)
    }

    /// Where a part goes, and how. What is in a window is about to be read, so it never streams.
    pub(super) fn target(&self, offset: usize, store: Store) -> (*mut u8, Store) {
        let store = if self.into.owner.is_some() { Store::Cached } else { store };
        (self.into.start.wrapping_add(offset), store)
    }

    pub(super) fn reducer(&self) -> Option<Reducer> {
        self.reduction.and_then(|(data_type, reduction)| Reducer::new(data_type, reduction))
    }
}

/// A part of a transfer within this server. Running it needs no endpoint.
pub struct Part {
    transfer: Transfer,
    twin: Option<Transfer>,
    offset: usize,
    len: usize,
    store: Store,
    _turn: Option<Locked>,
}

impl Part {
    /// Copies or reduces.
    ///
    /// # Safety
    /// It is called once, and the memory is still as [`Channels::transfer`] was promised.
    pub unsafe fn run(&self) {
        let Self { ref transfer, ref twin, offset, len, store, .. } = *self;
        let from = transfer.from.start.wrapping_add(offset).cast_const();
        let target @ (into, its_store) = transfer.target(offset, store);
        // SAFETY: the caller keeps both places valid, and equal or apart. Twins' targets are apart
        // too: `has_twin` has checked that only one is in a window.
        unsafe {
            match (transfer.reducer(), twin) {
                (Some(reducer), _) => reducer.fold(into, &[into, from], len, None, store),
                (None, Some(twin)) => {
                    kernel::copy_twice([target, twin.target(offset, store)], from, len)
                }
                (None, None) if from == into => {}
                (None, None) => kernel::copy(into, from, len, its_store),
            }
        }
    }
}

impl Channels {
    /// Does the next part of a transfer, and of its [twin](Transfer::has_twin) if it is given one.
    /// `store` is for memory outside the windows. Within this server, that only leaves the part in
    /// the `cursor`, for the caller to run.
    ///
    /// # Safety
    /// Both places are of these channels and for `len` bytes, at most one is far, and they are
    /// equal or apart. One outside the windows is valid until the transfer is over or the context
    /// closed. A reduction fits its type, and `len` is whole elements. All that holds for the twin
    /// too.
    pub unsafe fn transfer(
        &mut self,
        on: &mut Carrier<'_>,
        (transfer, twin): (&Transfer, Option<&Transfer>),
        store: Store,
        cursor: &mut Cursor,
    ) -> Result<Advance> {
        let Transfer { from, into, len, .. } = *transfer;
        // SAFETY: the caller answers for both places, and the match picks by which of them is far.
        let advance = unsafe {
            match (from.owner.filter(|_| from.is_far), into.owner.filter(|_| into.is_far)) {
                _ if len == 0 => Advance::Over(0),
                (Some(peer), _) => self.read_far(on, peer, transfer, store, cursor)?,
                (_, Some(peer)) => self.write_far(on, peer, transfer, cursor)?,
                (None, None) => {
                    self.write_part(on, transfer, &mut cursor.done, |_, offset, len, _turn| {
                        let (transfer, twin) = (*transfer, twin.copied());
                        cursor.part = Some(Part { transfer, twin, offset, len, store, _turn });
                        Ok(Outcome::Done)
                    })?
                }
            }
        };
        if let Advance::Over(_) = advance {
            (cursor.sent, cursor.done) = (None, 0);
        }
        Ok(advance)
    }

    /// Has `write` do the part after the bytes that are `done`, given its offset and length.
    /// Reductions into one window take turns, so that none loses another's work: it gets that too.
    pub(super) fn write_part(
        &self,
        on: &mut Carrier<'_>,
        transfer: &Transfer,
        done: &mut usize,
        write: impl FnOnce(&mut Carrier<'_>, usize, usize, Option<Locked>) -> Result<Outcome>,
    ) -> Result<Advance> {
        let len = MAX_MESSAGE.min(transfer.len - *done);
        let shared = transfer.into.owner.filter(|_| transfer.reduction.is_some());
        let outcome = match shared.map(|owner| (owner, self.windows[&owner].try_lock(self.rank))) {
            Some((owner, Err(holder))) if holder >= on.endpoint.servers().len() => {
                return Err(Error::Damaged(owner).into());
            }
            Some((_, Err(holder))) => on.endpoint.wait_for(holder)?,
            turn => write(on, *done, len, turn.and_then(|(_, turn)| turn.ok()))?,
        };
        if let Outcome::Waiting(rank) = outcome {
            return Ok(Advance::Waiting(rank));
        }
        *done += len;
        Ok(if *done == transfer.len { Advance::Over(len) } else { Advance::Moved(len) })
    }
}
