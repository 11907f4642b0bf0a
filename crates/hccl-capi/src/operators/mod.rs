//! HCOMM's functions, for custom operators.

mod batch;
mod channels;
mod contexts;
mod descriptions;
mod exclusion;
mod notifies;
mod rank_graph;
mod threads;
mod transfers;

use std::ffi::c_int;
use std::sync::Arc;

use crate::failure::{Result, not_in_enum, unsupported};

/// What a communicator has handed out. It ends with this.
#[derive(Default)]
pub struct Resources {
    threads: threads::Acquired,
    channels: channels::Acquired,
    lists: rank_graph::Lists,
    exclusion: Arc<exclusion::Exclusion>,
}

impl Drop for Resources {
    fn drop(&mut self) {
        self.exclusion.close();
    }
}

/// Checks that a `CommEngine` is one of the host's.
fn check_engine(engine: c_int) -> Result {
    on_gpus!(crate::gpu::refuse("custom operators", "use the built-in ones"));
    let name = match engine {
        0 | 1 => return Ok(()),
        2 => "AICPU",
        3 => "AICPU_TS",
        4 => "AIV",
        5 => "CCU",
        _ => return Err(not_in_enum("engine", engine, "CommEngine")),
    };
    Err(unsupported(format!(
        "only Ascend chips have COMM_ENGINE_{name}; use COMM_ENGINE_CPU_TS or COMM_ENGINE_CPU"
    )))
}
