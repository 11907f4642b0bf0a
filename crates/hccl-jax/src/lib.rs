//! The 15 functions of MPI that JAX's CPU collectives call. This is internal: users have `hccl.jax`
//! in Python. It is no general MPI.
//!
//! jaxlib reaches MPI through MPItrampoline, which loads the library that `MPITRAMPOLINE_LIB` names
//! and looks up every name of its ABI 2.9. A library that links this crate exports them all.

mod communicators;
mod constants;
mod error;
mod functions;
mod reduction;
mod transfers;
mod unsupported;

pub use communicators::{abort, serve};
pub use functions::is_loaded;
