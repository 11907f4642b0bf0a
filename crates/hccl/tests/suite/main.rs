//! The crate as its users see it. One binary, because linking takes longer than most tests.

mod harness;
mod model;

mod allocations;
mod any_source;
mod bad_input;
mod buffers;
mod callbacks;
mod collectives;
mod copies;
mod events;
mod failures;
mod forks;
mod groups;
mod huge_counts;
mod lanes;
mod logging;
mod mismatches;
mod networks;
mod operators;
mod pending;
mod point_to_point;
mod rank_tables;
mod rendezvous;
mod repeatability;
mod resources;
mod servers;
mod start_up_faults;
mod stopping;
mod strangers;
mod streams;
mod tcp;
mod timeouts;
mod traces;
mod tuning;
