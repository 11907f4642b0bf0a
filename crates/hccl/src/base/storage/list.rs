//! Claiming the same buffers again and again, however many, without allocating.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Access, Claims, Storage};
use crate::base::error::Result;
use crate::base::timeline::{Point, Ticket, Timeline};

/// Buffers in the order of locking, which it keeps alive.
pub(crate) struct ClaimList(Vec<(Arc<Storage>, Access)>);

/// Memory for the guards of a long list. Its elements have their layout.
#[derive(Default)]
pub(crate) struct Room(Vec<[usize; 4]>);

impl ClaimList {
    pub fn new(mut uses: Vec<(Arc<Storage>, Access)>) -> Self {
        uses.sort_unstable_by_key(|(storage, access)| (Arc::as_ptr(storage), *access));
        uses.dedup_by_key(|(storage, _)| Arc::as_ptr(storage));
        Self(uses)
    }

    /// Claims all or none for a task of `queue`. `admit` gets the [conflicts](Claims::conflicts),
    /// and answers with the task's ticket.
    pub fn claim(
        &self,
        room: &mut Room,
        queue: &Arc<impl Timeline>,
        admit: impl FnOnce(&mut dyn Iterator<Item = Point>) -> Ticket,
    ) -> Result<Ticket> {
        let mut claims = Claims(SmallVec::new());
        if self.0.len() > claims.0.inline_size() {
            claims.0 = SmallVec::from_vec(recycle(std::mem::take(&mut room.0)));
        }
        for (storage, access) in &self.0 {
            claims.0.push(((storage, *access), storage.lock_for(*access)?));
        }
        let ticket = admit(&mut claims.conflicts(queue));
        claims.extend(queue, ticket);
        if claims.0.spilled() {
            room.0 = recycle(claims.0.into_vec());
        }
        Ok(ticket)
    }
}

/// An empty vector in the memory of `old`, which `collect` reuses if the layouts are equal.
fn recycle<A, B>(old: Vec<A>) -> Vec<B> {
    old.into_iter().filter_map(|_| None).collect()
}
