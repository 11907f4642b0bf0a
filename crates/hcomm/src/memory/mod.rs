//! Memory that other processes can map.

mod allocation;
mod block_ends;
mod free_list;
mod heap;
mod peer_block;
mod pins;
mod reservation;
mod reserved;
mod shadow;
mod snapshot;
mod uses;
mod window;

pub use allocation::Allocation;
pub(crate) use heap::Heap;
pub use heap::free_and_total_memory;
pub use peer_block::PeerBlock;
pub(crate) use pins::{Keys, Pin};
pub use reservation::Reservation;
pub use snapshot::snapshot_under_way;
pub use uses::{check_bounds, note_use};
pub(crate) use window::{Locked, Window};

pub(crate) use crate::sys::mapping::{Access, Mapping, Segment};
