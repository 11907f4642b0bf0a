//! Memory that other processes can map.

mod free_list;
mod heap;
mod mapping;
mod pins;
mod reservation;
mod window;

pub use heap::Allocation;
pub(crate) use heap::Heap;
pub(crate) use mapping::{Access, Mapping, Segment};
pub(crate) use pins::{Keys, Pin};
pub use reservation::Reservation;
pub(crate) use window::Window;
