//! Collectives over several servers, composed from the flat algorithms.
//!
//! At each level a few ranks form a team and run a flat schedule. Its seats then stand for ranks,
//! and each of its blocks for a lot of real ones. Data is reduced before it goes up a level and
//! spread after it comes down, so the slowest links carry the least.

pub(crate) mod domains;
pub(crate) mod grid;
pub(crate) mod lanes;
pub(crate) mod leaders;
mod lift;
pub(crate) mod pipeline;
pub(crate) mod round_robin;
mod team;
pub(crate) mod tiers;
