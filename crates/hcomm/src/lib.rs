//! The layer under `hccl`: bootstrap, links, channels, shareable memory and reduction kernels.
//!
//! It moves and combines bytes, and knows no collective by name. This crate is internal: its
//! interface changes without notice.

pub mod bootstrap;
pub mod channels;
#[cfg(feature = "cuda")]
pub mod cuda;
mod endpoint;
mod error;
pub mod kernel;
pub mod log;
mod memory;
mod notice;
pub mod overlay;
pub mod roce;
pub mod secure;
mod shm;
pub mod status_page;
pub mod sys;
mod tcp;
pub mod wire;

pub use endpoint::{Context, Delivery, Endpoint, Fold, Loan, Operand, Outcome, Staging, Target};
pub use error::{Error, Result};
pub use memory::{
    Allocation, Reservation, check_bounds, free_and_total_memory, note_use, snapshot_under_way,
};
pub use notice::Notice;
pub use sys::poller::{Poller, Ready};
pub use wire::{Envelope, Fingerprint, Key, MAX_MESSAGE};
