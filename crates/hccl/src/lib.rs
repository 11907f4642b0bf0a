//! Collective communication among processes or threads, on one Linux machine or many.
//!
//! Start this program with `hccl run -n 4`, `torchrun`, `mpirun` or `srun`:
//!
//! ```
//! use hccl::{Communicator, Reduction};
//!
//! let world = Communicator::from_env()?;
//! let mut gradients = vec![1.0_f32; 1024];
//! world.all_reduce(&mut gradients, Reduction::Sum)?;
//! assert_eq!(gradients[0], world.size() as f32);
//! # Ok::<(), hccl::Error>(())
//! ```
//!
//! Every operation is a method of [`Communicator`]. Its [`Data`] argument decides how it runs:
//!
//! | Argument | Memory | The call |
//! |---|---|---|
//! | `&mut slice` | in place | blocks |
//! | `(&input, &mut output)` | out of place | blocks |
//! | [`stream.with(&buffer)`](Stream::with) | in place | is queued |
//! | [`stream.with_pair(&input, &output)`](Stream::with_pair) | out of place | is queued |
//!
//! Queued calls can also be recorded once as a [`Graph`], which fuses and overlaps them.
//!
//! Any memory works. Peers read a [`Buffer`] where it lies, which saves a copy.
//!
//! The same call on the same ranks gives the same bits on every run and on every rank. A call that
//! cannot finish returns an [`Error`] that names the rank at fault.

mod api;
mod base;
mod call;
mod exec;
mod ext;
mod graph;
mod health;
#[doc(hidden)]
pub mod internal;
mod sched;

pub use api::{
    Communicator, Data, DataMut, Elements, Event, Joining, Operands, RankTable, RootInfo, Stream,
    Transfer, group, trace,
};
pub use base::{
    Buffer, Config, Element, Error, ErrorKind, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0,
    HiF8, ReadGuard, Result, WriteGuard,
};
pub use call::{Blocks, Sender};
#[cfg(feature = "cuda")]
pub use ext::cuda;
pub use ext::{plan, primitives, schedule};
pub use graph::{Capture, Graph};
pub use half::{bf16, f16};
pub use hccl_plan::Algorithm;
pub use hcomm::kernel::{Compression, DataType, Reduction};
