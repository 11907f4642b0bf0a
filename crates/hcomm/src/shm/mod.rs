//! The shared-memory link.
//!
//! A rank writes only its own memory, and maps its peers' read-only. Its outbox holds one half of
//! each of its links, and the slots through which it stages data that peers cannot reach.

mod frame;
mod link;
mod loans;
mod outbox;
mod ring;
mod staging;
mod sync;
mod view;

pub(crate) use frame::{Frame, INLINE_BYTES, Lent, Location};
pub(crate) use link::{Around, ShmLink, Taken};
pub(crate) use outbox::{Lease, Outbox, Reserved};
pub(crate) use ring::order_wakeups;
