//! Collective algorithms as pure functions from a rank to its [`Schedule`].
//!
//! Nothing here touches a socket, a clock or a buffer. This crate is internal to `hccl`: its
//! interface changes without notice.
#![forbid(unsafe_code)]

mod algorithms;
pub mod chunking;
mod compressed;
mod dice;
mod ensemble;
mod levels;
mod links;
mod plan;
mod player;
mod round;
mod schedule;
mod select;
mod simulate;
mod topology;
mod verify;

pub use algorithms::{Seat, shares};
pub use compressed::CompressedPlan;
pub use ensemble::{Ensemble, Progress};
pub use links::{LinkModel, Links};
pub use plan::{Algorithm, Plan};
pub use round::Transfers;
pub use schedule::{Buffer, Collective, Fold, Operand, Round, Schedule, Send, Span};
pub use select::{Policy, Preference, Selector, estimate, float8_reason, reason, select};
pub use simulate::{Prediction, draw, simulate};
pub use topology::Topology;
pub use verify::{Block, Counterexample, Fault, Proof, Site, prove, verify, verify_streaming};
