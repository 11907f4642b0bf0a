//! Collectives on lists of arrays, each of which is read or written where it lies.

use hccl::Blocks;
use hccl::internal::{gather_v, scatter_v};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::array::Lists;
use crate::communicator::{BACKGROUND_BYTES, Communicator};
use crate::request::Request;
use crate::tracks::Route;

#[derive(Clone, Copy, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
enum Collective {
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
}

/// Each list has an array for every rank, or this rank's alone, or none, as the `collective` needs.
///
/// A call on another `lane` than 0 is in order only with that lane's. One that raises `ValueError`
/// has not begun.
#[pyfunction]
#[pyo3(signature = (world, collective, inputs, outputs, *, op=None, root=0, lane=0, wait))]
#[expect(clippy::too_many_arguments, reason = "Python names them")]
pub fn call_on_lists(
    world: &Bound<'_, Communicator>,
    collective: &str,
    inputs: Vec<Bound<'_, PyAny>>,
    outputs: Vec<Bound<'_, PyAny>>,
    op: Option<&str>,
    root: usize,
    lane: u64,
    wait: bool,
) -> PyResult<Request> {
    let unknown = |_| PyValueError::new_err(format!("{collective} takes no lists"));
    let (py, this, collective) = (world.py(), world.get(), collective.parse().map_err(unknown)?);
    let lists = Lists::borrow(&inputs, &outputs)?;
    let reduction = op.map(|op| lists.element.reduction(op)).transpose()?;
    let (world, is_large) = (this.member.world()?.lane(lane), lists.bytes() >= BACKGROUND_BYTES);
    let route = if lane == 0 { Route::Collectives } else { Route::Lane(lane) };
    let (call, ()) = this.member.hold(route, this.timeout, lists, |lists, stream| {
        // SAFETY: `hold` keeps the lists until the call is over, and it touches only their blocks.
        let (data, input, output) = unsafe { lists.on(stream) };
        // What a rank other than the root takes the root's list for.
        let like = |own: &[usize]| own.repeat(world.size());
        match collective {
            Collective::AllGather => world.all_gather_v(data, output),
            Collective::ReduceScatter => {
                world.reduce_scatter_v(data, input, reduction.unwrap_or(hccl::Reduction::Sum))
            }
            Collective::AllToAll => world.all_to_all_v(data, input, output),
            Collective::Gather if world.rank() == root => gather_v(&world, data, output, root),
            Collective::Scatter if world.rank() == root => scatter_v(&world, data, input, root),
            Collective::Gather => {
                gather_v(&world, data, Blocks::packed(&like(&lists.inputs.counts)), root)
            }
            Collective::Scatter => {
                scatter_v(&world, data, Blocks::packed(&like(&lists.outputs.counts)), root)
            }
        }
    })?;
    this.request(py, (route, call, None), wait, is_large)
}
