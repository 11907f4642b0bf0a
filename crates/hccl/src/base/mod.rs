//! What all other modules use: errors, settings, elements, buffers, locks and polling.

mod buffer;
mod config;
mod element;
mod error;
mod poll;
mod storage;
mod sync;
mod timeline;
pub(crate) mod trace;

pub use buffer::{Buffer, ReadGuard, WriteGuard};
pub(crate) use buffer::{Memory, part_of};
pub use config::Config;
pub(crate) use config::{Part, Settings, Timeout};
pub use element::{Element, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0, HiF8};
pub(crate) use error::Details;
pub use error::{Error, ErrorKind, Result};
pub(crate) use poll::{Effort, Nap, Progress};
pub(crate) use storage::{Access, ClaimList, Claims, Room, Storage, Use, as_cohort, as_cohort_of};
pub(crate) use sync::{Lock, Maker, PerProcess, Signal, check_maker, spawn};
pub(crate) use timeline::{Completions, Point, Ticket, Timeline};
