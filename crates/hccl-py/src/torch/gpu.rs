//! Calls on a GPU's memory, which is given by address. This has never run on a GPU.

use std::sync::Arc;

use hccl::cuda::{Device, Stream};
use hccl::internal::gpu::raw_parts;
use hccl::{Blocks, Reduction};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::array::{Access, Arrays};
use crate::communicator::Communicator;
use crate::error::exception;
use crate::member::Member;

#[derive(Clone, Copy, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
enum Operation {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    Gather,
    Scatter,
    AllToAll,
    Send,
    Recv,
}

/// An address, and a number of bytes.
type Span = (u64, usize);

/// A communicator's calls on one GPU. All its ranks make one, which waits for them.
#[pyclass(frozen, module = "hccl._native")]
pub struct GpuCommunicator {
    member: Arc<Member>,
    device: Device,
}

#[pymethods]
impl GpuCommunicator {
    #[new]
    fn new(py: Python<'_>, world: &Communicator, device: usize) -> PyResult<Self> {
        let (member, world) = (world.member.clone(), world.member.world()?);
        let attach = move || {
            let device = Device::open(device).inspect_err(|_| world.abort())?;
            world.attach(device).map(|()| device)
        };
        Ok(Self { member, device: py.detach(attach).map_err(exception)? })
    }

    /// Queues a call on the CUDA stream with this handle, once the peers have made theirs.
    ///
    /// Its elements are those of the host's array `like`. Without an `input` it is in place. The
    /// memory must stay allocated until the stream has passed it. `rank` is the root or the peer.
    #[pyo3(signature = (
        operation, stream, like, input, output, *, op=None, rank=0, counts=None, recv_counts=None
    ))]
    #[expect(clippy::too_many_arguments, reason = "Python names them")]
    fn call(
        &self,
        operation: &str,
        stream: usize,
        like: &Bound<'_, PyAny>,
        input: Option<Span>,
        output: Span,
        op: Option<&str>,
        rank: usize,
        counts: Option<Vec<usize>>,
        recv_counts: Option<Vec<usize>>,
    ) -> PyResult<()> {
        use Operation::*;
        let unknown = |_| PyValueError::new_err(format!("{operation} is no operation"));
        let (operation, world) = (operation.parse().map_err(unknown)?, self.member.world()?);
        let element = Arrays::one(like, Access::Read)?.element;
        let reduction = op.map_or(Ok(Reduction::Sum), |op| element.reduction(op))?;
        let counts = [counts, recv_counts].map(|counts| counts.map(|it| element.scale(it)));
        let scalars = |(start, bytes): Span| (start, bytes / element.scalar.size());
        let call = move || {
            let handle = std::ptr::with_exposed_provenance_mut(stream);
            // SAFETY: `hccl.torch` passes a stream of this device, which it holds meanwhile.
            let stream = unsafe { Stream::from_raw(self.device, handle) };
            let (input, output) = (input.map(scalars), scalars(output));
            // SAFETY: it passes the memory of tensors, which PyTorch's allocator reuses only in the
            // order of this stream.
            let data = unsafe { raw_parts(input, output, element.scalar, &stream) };
            match (operation, counts.each_ref().map(|it| it.as_deref().map(Blocks::packed))) {
                (AllReduce, _) => world.all_reduce(data, reduction),
                (Reduce, _) => world.reduce(data, reduction, rank),
                (Broadcast, _) => world.broadcast(data, rank),
                (AllGather, [Some(blocks), _]) => world.all_gather_v(data, blocks),
                (AllGather, _) => world.all_gather(data),
                (ReduceScatter, [Some(it), _]) => world.reduce_scatter_v(data, it, reduction),
                (ReduceScatter, _) => world.reduce_scatter(data, reduction),
                (Gather, _) => world.gather(data, rank),
                (Scatter, _) => world.scatter(data, rank),
                (AllToAll, [Some(sent), Some(taken)]) => world.all_to_all_v(data, sent, taken),
                (AllToAll, _) => world.all_to_all(data),
                (Send, _) => world.send(data, rank),
                (Recv, _) => world.recv(data, rank),
            }
        };
        like.py().detach(call).map_err(exception)
    }

    /// Raises the error that has failed the communicator, if one has.
    fn check(&self) -> PyResult<()> {
        self.member.world()?.check().map_err(exception)
    }
}
