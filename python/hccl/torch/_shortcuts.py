"""The commonest blocking calls, made on their tensors just as they are.

Looking tensors over and keeping a `Call` takes longer than a small exchange. A call that raises one
of `REFUSALS` here has not begun, and its namesake in `_collectives` copies or explains.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._native import Communicator
from ._call import OPS, check_even_rows

REFUSALS = (KeyError, TypeError, ValueError)


def all_reduce(world: Communicator, tensors: Sequence[Tensor], opts: Any) -> None:
    (tensor,) = tensors
    world.all_reduce(_literal(tensor), op=OPS[hash(opts.reduceOp)])


def broadcast(world: Communicator, tensors: Sequence[Tensor], opts: Any) -> None:
    (tensor,) = tensors
    world.broadcast(_literal(tensor), root=opts.rootRank)


def all_gather_single(world: Communicator, output: Tensor, input: Tensor, opts: Any) -> None:
    world.all_gather(_literal(input), _literal(output))


def reduce_scatter_single(world: Communicator, output: Tensor, input: Tensor, opts: Any) -> None:
    world.reduce_scatter(_literal(input), _literal(output), op=OPS[hash(opts.reduceOp)])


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
    world.all_to_all(_literal(input), _literal(output))


def _literal(tensor: Tensor) -> Tensor:
    """Refuses what DLPack would export with other values, or take long to refuse."""
    if tensor.is_sparse or tensor.is_conj() or tensor.is_neg():
        raise ValueError
    return tensor
