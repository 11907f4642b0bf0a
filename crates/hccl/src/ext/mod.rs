//! The public modules that build on communicators.

#[cfg(feature = "cuda")]
pub mod cuda;
pub mod plan;
pub mod primitives;
pub mod schedule;
