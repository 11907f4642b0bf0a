//! A rail carries bytes in order, and may break.
//!
//! It writes one of a channel's streams, or fills one of its readers, or both. It opens its stream
//! once it has proved that it leads to the peer, and closes it when it breaks. Nothing blocks.

pub mod rdma;
#[cfg(test)]
pub(crate) mod simulated;
pub(crate) mod tcp;
