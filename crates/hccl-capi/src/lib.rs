//! `libhccl.so`: converts C arguments and errors to and from the `hccl` crate.
//!
//! The headers in `include/` document each function, and what its pointers must be. That is the
//! safety contract of every `unsafe` function here.
#![allow(non_snake_case, clippy::missing_safety_doc)]

mod acl;
mod comm;
mod failure;
mod handles;
