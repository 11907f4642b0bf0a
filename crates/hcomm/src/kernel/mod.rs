//! Copying and reducing memory with vector instructions.
//!
//! The loops in `fold` and `copy` are written once, over the `Vector` trait, which each file in
//! `isa` implements for one instruction set. On x86-64, `isa/pair` has faster ones for sums of two
//! inputs. All instruction sets give the same bits.

mod calibration;
pub mod compression;
mod copy;
mod element;
mod float8;
mod float_mode;
mod fold;
mod int128;
mod isa;
mod lanewise;
mod prefetch;
mod reducer;
mod scalar;
mod store;
#[cfg(test)]
mod tests;
mod types;
mod vector;
mod walk;
mod widening;

pub use copy::{copy, copy_twice};
pub(crate) use prefetch::claim_lines;
pub use reducer::Reducer;
pub use store::{CacheShare, Store};
pub use types::{Compression, DataType, Reduction};
pub(crate) use walk::CACHE_LINE;
pub use widening::Widening;
