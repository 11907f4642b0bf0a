//! The crate as its users see it. One binary, because linking takes longer than most tests.

mod harness;
mod model;

mod allocations;
mod bad_input;
mod buffers;
mod collectives;
mod failures;
mod huge_counts;
mod lanes;
mod mismatches;
mod point_to_point;
mod rendezvous;
mod repeatability;
mod resources;
mod streams;
mod timeouts;
