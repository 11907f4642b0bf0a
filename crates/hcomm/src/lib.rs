//! The layer under `hccl`: bootstrap, links, one-sided access, shareable memory and reduction kernels.
//!
//! It moves and combines bytes, and knows no collective by name. This crate is internal: its
//! interface changes without notice.

pub mod bootstrap;
#[cfg(feature = "cuda")]
pub mod cuda;
mod endpoint;
mod error;
pub mod kernel;
mod link;
pub mod log;
mod memory;
pub mod overlay;
pub mod rma;
mod secure;
pub mod status_page;
pub mod sys;
pub mod wire;

pub use endpoint::{
    Contact, Context, Delivery, Endpoint, Exchange, Fold, Loan, Observation, Operand, Outcome,
    Place, Reached, Staging, Target, Term,
};
pub use error::{Error, Result};
pub use link::net::rail::rdma as roce;
pub use link::net::{Healing, Retry};
pub use link::{Fault, Notice};
pub use memory::{
    Allocation, PeerBlock, Reservation, check_bounds, free_and_total_memory, note_use,
    snapshot_under_way,
};
pub use sys::poller::{Poller, Ready};
pub use wire::{Envelope, Fingerprint, Key, MAX_MESSAGE};
