//! The commonest collectives of PyTorch's, and their arguments.

use std::time::Duration;

use hccl::{Operands, Reduction, Stream};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::array::{Tensor, TensorReader};

/// By the names of a process group's methods.
#[derive(Clone, Copy, PartialEq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Operation {
    Allreduce,
    Broadcast,
    AllGatherSingle,
    ReduceScatterSingle,
    AllToAllSingle,
}

/// What is needed of PyTorch to read a call.
#[derive(FromPyObject)]
pub struct Reader {
    tensors: TensorReader,
    /// The names of reductions, by their hashes.
    reductions: Py<PyDict>,
    /// The `timeout` of options that have none.
    no_timeout: Py<PyAny>,
}

/// A call whose tensors can be used just as they are.
pub struct Call {
    pub operation: Operation,
    /// `None` if it is the output.
    input: Option<Tensor>,
    pub output: Tensor,
    pub is_async: bool,
    pub timeout: Option<Duration>,
    reduction: Reduction,
    root: usize,
}

impl Reader {
    /// `None` for anything unusual, which Python then copies or explains.
    #[inline]
    pub fn call(
        &self,
        operation: Operation,
        arguments: &Bound<'_, PyTuple>,
        ranks: usize,
    ) -> Option<Call> {
        use Operation::*;
        let py = arguments.py();
        let argument = |index| arguments.get_borrowed_item(index).ok();
        let (input, output, count) = match operation {
            Allreduce | Broadcast => {
                let first = argument(0)?;
                let list = first.cast::<PyList>().ok().filter(|list| list.len() == 1)?;
                let tensor = list.get_item(0).ok()?;
                // DLPack would take long to refuse it.
                let is_sparse = || tensor.getattr(intern!(py, "is_sparse")).ok()?.is_truthy().ok();
                if operation == Allreduce && is_sparse()? {
                    return None;
                }
                (None, self.tensors.read(&tensor)?, 2)
            }
            AllGatherSingle | ReduceScatterSingle | AllToAllSingle => {
                let tensor = |index| self.tensors.read(&*argument(index)?);
                let (output, input) = (tensor(0)?, tensor(1)?);
                let count = if operation == AllToAllSingle { 5 } else { 3 };
                (Some(input).filter(|it| it.element == output.element).map(Some)?, output, count)
            }
        };
        let options = argument(count - 1).filter(|_| arguments.len() == count)?;
        let option = |name| options.getattr(name).ok();
        let timeout = option(intern!(py, "timeout"))?;
        let mut call = Call {
            operation,
            input,
            output,
            is_async: option(intern!(py, "asyncOp"))?.is_truthy().ok()?,
            timeout: match timeout.gt(&self.no_timeout).ok()? {
                true => Some(timeout.extract().ok()?),
                false => None,
            },
            reduction: Reduction::Sum,
            root: 0,
        };
        match operation {
            Allreduce | ReduceScatterSingle => {
                let hash = option(intern!(py, "reduceOp"))?.hash().ok()?;
                let name = self.reductions.bind(py).get_item(hash).ok()??;
                call.reduction = call.output.element.reduction(name.extract().ok()?).ok()?;
            }
            Broadcast => call.root = option(intern!(py, "rootRank"))?.extract().ok()?,
            AllToAllSingle => {
                let has_splits =
                    !(argument(2)?.is_empty().ok()? && argument(3)?.is_empty().ok()?);
                // The communicator sees only elements, and would cut a row in two.
                let cuts_rows = call.input().shape.first().is_some_and(|rows| rows % ranks != 0);
                if has_splits || cuts_rows {
                    return None;
                }
            }
            AllGatherSingle => {}
        }
        Some(call)
    }
}

impl Call {
    pub fn input(&self) -> &Tensor {
        self.input.as_ref().unwrap_or(&self.output)
    }

    /// # Safety
    /// This must live until the call has finished.
    #[inline]
    pub unsafe fn queue(&self, world: &hccl::Communicator, stream: &Stream) -> hccl::Result<()> {
        // SAFETY: the caller keeps both tensors.
        let data: Operands<'_> = unsafe { self.output.on(self.input.as_ref(), stream) };
        match self.operation {
            Operation::Allreduce => world.all_reduce(data, self.reduction),
            Operation::Broadcast => world.broadcast(data, self.root),
            Operation::AllGatherSingle => world.all_gather(data),
            Operation::ReduceScatterSingle => world.reduce_scatter(data, self.reduction),
            Operation::AllToAllSingle => world.all_to_all(data),
        }
    }
}
