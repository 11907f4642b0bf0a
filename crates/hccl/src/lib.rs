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
//!
//! Items that this documentation hides serve the library's other crates, and may change in any
//! release.

mod buffer;
mod call;
mod communicator;
mod config;
#[cfg(feature = "cuda")]
pub mod cuda;
mod data;
mod element;
mod engine;
mod error;
mod graph;
mod grouping;
pub mod plan;
pub mod primitives;
mod rank_table;
mod recovery;
mod root_info;
pub mod schedule;
#[doc(hidden)]
pub mod status;
mod storage;
mod stream;
mod sync;
pub mod trace;

pub use buffer::{Buffer, ReadGuard, WriteGuard};
pub use call::{Blocks, Sender};
pub use communicator::{Communicator, Joining, Transfer};
pub use config::Config;
pub use data::{Data, DataMut, Elements, Operands};
pub use element::{Element, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0, HiF8};
pub use error::{Error, ErrorKind, Result};
pub use graph::{Capture, Graph};
pub use grouping::group;
pub use half::{bf16, f16};
pub use hccl_plan::Algorithm;
pub use hcomm::kernel::{DataType, Reduction};
pub use rank_table::RankTable;
pub use root_info::RootInfo;
pub use stream::{Event, Stream};

// For the C, Python and TensorFlow interfaces.
#[doc(hidden)]
pub use grouping::{group_end, group_start};
#[doc(hidden)]
pub use stream::{Dispatcher, Pending};
