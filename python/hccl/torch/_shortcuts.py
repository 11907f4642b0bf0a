"""The commonest blocking calls, made on their tensors just as they are.

Looking tensors over and keeping a `Call` takes longer than a small exchange. A call that raises one
of `REFUSALS` here has not begun, and its namesake in `_collectives` copies or explains.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch._C import _increment_version

from .._native import Communicator
from ._call import OPS, check_even_rows

REFUSALS = (KeyError, TypeError, ValueError)


def all_reduce(world: Communicator, tensors: Sequence[Tensor], opts: Any) -> None:
    (tensor,) = tensors
    if tensor.is_sparse:  # DLPack would take long to refuse it.
        raise ValueError
    world.all_reduce(tensor, op=OPS[hash(opts.reduceOp)])


def broadcast(world: Communicator, tensors: Sequence[Tensor], opts: Any) -> None:
    (tensor,) = tensors
    world.broadcast(tensor, root=opts.rootRank)


def all_gather_single(world: Communicator, output: Tensor, input: Tensor, opts: Any) -> None:
    world.all_gather(input, output)
    _increment_version((output,))


def reduce_scatter_single(world: Communicator, output: Tensor, input: Tensor, opts: Any) -> None:
    world.reduce_scatter(input, output, op=OPS[hash(opts.reduceOp)])
    _increment_version((output,))


def all_to_all_single(
    world: Communicator,
    output: Tensor,
    input: Tensor,
    output_splits: list[int],
    input_splits: list[int],
    opts: Any,
) -> None:
    if input_splits or output_splits:
        raise ValueError
    check_even_rows(input, world.size)
    world.all_to_all(input, output)
