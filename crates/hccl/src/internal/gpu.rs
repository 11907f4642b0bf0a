//! What the C and Python interfaces need beyond [`cuda`](crate::cuda).

use hcomm::cuda as driver;

use crate::api::{Operands, Stream, Target};
use crate::base::{Error, Memory, Result};
use crate::call::Form;
use crate::graph::OnGpu;
use crate::{DataType, cuda};

/// Makes a new `stream` stand for a new stream of the GPU, which runs its calls, copies, fills and
/// events. Queueing still waits for no peer. It must be given no capture, replay or custom operator.
pub fn run_on(stream: Stream, gpu: driver::Device) -> Result<Stream> {
    let on_gpu = OnGpu::new(stream.state.queue.clone(), gpu)?;
    let has_one = |_| Error::invalid("the stream has a GPU already");
    stream.state.gpu.set(on_gpu).map_err(has_one).map(|()| stream)
}

/// The library's error for the driver's.
pub fn from_driver(error: driver::Error) -> Error {
    crate::exec::cuda::from_driver(error)
}

/// As [`raw_parts`](super::raw_parts), for a GPU's memory.
///
/// # Safety
/// As for [`cuda::Stream::with_raw`].
pub unsafe fn raw_parts(
    input: Option<(u64, usize)>,
    output: (u64, usize),
    data_type: DataType,
    stream: &cuda::Stream,
) -> Operands<'_> {
    let memory = |(start, len): (u64, usize)| Memory {
        start: std::ptr::without_provenance_mut(start as usize),
        len,
        storage: None,
    };
    let form = if input.is_some() { Form::Separate } else { Form::InPlace };
    let sides = (memory(input.unwrap_or(output)), memory(output));
    Operands::new(data_type, sides, form, Some(Target::Gpu(&stream.0)))
}
