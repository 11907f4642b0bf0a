//! The `cuda` feature, on the simulated driver of `driver/`, or with `cargo xtask test-gpu` on a GPU.

mod devices;
mod failures;
mod groups;
mod harness;
mod kernels;
mod model;
mod operations;
mod program;
mod queues;
mod refusals;
mod relaying;
mod serving;
mod values;
