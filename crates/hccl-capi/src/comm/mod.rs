//! HCCL's own functions.

mod collectives;
mod communicator;
mod config;
mod determinism;
mod group;
mod identity;
mod init;
mod memory_range;
mod point_to_point;
mod recovery;
mod result_text;
mod types;
mod uneven;
mod window;
