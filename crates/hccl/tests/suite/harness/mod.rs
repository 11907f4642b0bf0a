//! Runs one test body on every rank of a job, as threads or as processes.

mod board;
mod checks;
mod children;
mod job;
pub mod machine;
mod random;
mod rank;

pub use checks::{assert_error, assert_same, eventually, pattern};
pub use children::{Child, Spawn};
pub use job::Job;
pub use random::Random;
pub use rank::{Rank, set_variable};
