//! TensorFlow's interface for custom ops, behind safe types.

mod attributes;
mod c_api;
mod optimizer;
mod registry;
mod run;
mod status;
mod tensor;

pub use attributes::Attributes;
pub use c_api::load;
pub use optimizer::{Item, Pass, add_pass};
pub use registry::{Definition, Kernel, Start, define};
pub use run::{Port, Run};
pub use tensor::Tensor;
