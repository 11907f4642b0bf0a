//! HCCL's operators as asynchronous TensorFlow ops, and the named groups that they run in. This is
//! internal: users have `npu_bridge`, `hccl.manage` and `hccl.split` in Python.
//!
//! It builds without TensorFlow, whose C interface [`register`] finds in the running process.

mod call;
mod error;
mod framework;
mod fusion;
pub mod groups;
mod kernel;
mod matching;
mod ops;
pub mod outbox;

pub use error::{Code, Error, Result};
pub use framework::{Item, Pass, add_pass};
pub use fusion::{MOST_FUSED_BYTES, Split};
pub use ops::register;
