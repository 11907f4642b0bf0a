//! Any call, described as data, with the result that a serial program would give.

mod case;
mod layout;
mod perform;
mod values;

pub use case::{Case, Op, interesting_count};
pub use perform::{Style, check, outcome};
pub use values::Values;
