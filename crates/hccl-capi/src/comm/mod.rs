//! HCCL's own functions.

mod collectives;
mod communicator;
mod types;
