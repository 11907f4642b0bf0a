//! HCCL's own functions.

mod collectives;
pub mod communicator;
mod config;
mod determinism;
mod elastic;
mod group;
mod identity;
mod init;
mod memory_range;
mod point_to_point;
mod recovery;
mod result_text;
mod suspension;
pub mod types;
mod uneven;
mod window;
