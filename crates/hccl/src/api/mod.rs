//! The types and methods that programs call.

mod communicator;
mod data;
mod event;
mod graphs;
mod grouping;
mod rank_table;
mod root_info;
mod stream;
pub mod trace;

pub use communicator::{Communicator, Joining, Transfer};
#[cfg(feature = "cuda")]
pub(crate) use data::Target;
pub use data::{Data, DataMut, Elements, Operands};
pub use event::Event;
pub(crate) use grouping::{Kind, admit, is_in_group};
pub use grouping::{group, group_end, group_start};
pub use rank_table::RankTable;
pub use root_info::RootInfo;
pub use stream::Stream;
