"""PyTorch's operations, in terms of a communicator's. Outputs come before inputs.

Autograd hears of the same writes as with Gloo: those of gathers, reduce-scatters and lists.
Programs count on its not hearing of the others, as when they sum a loss before its `backward`.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.autograd.graph import increment_version

from ._call import Call, check_even_rows, native_op, overlapping, read, read_joined
from ._sparse import all_reduce_sparse

_T = TypeVar("_T")
Tensors = Sequence[Tensor]

# Up to this size, copying tensors together costs less than a call for each.
_MOST_JOINED_BYTES = 256 << 10


def all_reduce(call: Call, tensors: Tensors, opts: Any) -> None:
    tensor = _only(tensors)
    _all_reduce(call, tensor, tensor, opts)


def _all_reduce(call: Call, output: Tensor, input: Tensor, opts: Any) -> None:
    """`input` is `output`, or a dense one's copy."""
    if output.is_sparse:
        return all_reduce_sparse(call, output, opts.reduceOp)
    data, op = call.read_operand(input, opts.reduceOp)
    call.make(call.world.all_reduce, call.write_via(output, data), op=op)


def all_reduce_coalesced(call: Call, tensors: Tensors, opts: Any) -> None:
    is_alike = len({it.dtype for it in tensors}) == 1 and not any(it.is_sparse for it in tensors)
    if is_alike and sum(tensor.nbytes for tensor in tensors) <= _MOST_JOINED_BYTES:
        data, op = call.read_operand(read_joined(tensors), opts.reduceOp)
        call.make(call.world.all_reduce, call.write_joined(tensors, data), op=op)
    else:
        # As above, each is reduced from what it holds now.
        copies = {place: tensors[place].detach().clone() for place in overlapping(tensors)}
        for place, tensor in enumerate(tensors):
            _all_reduce(call, tensor, copies.get(place, tensor), opts)
    increment_version(tensors)


def reduce(call: Call, tensors: Tensors, opts: Any) -> None:
    tensor, root = _only(tensors), opts.rootRank
    data, op = call.read_operand(tensor, opts.reduceOp)
    call.write_via(tensor, data if call.world.rank == root else tensor)
    call.make(call.world.reduce, data, root=root, op=op)


def broadcast(call: Call, tensors: Tensors, opts: Any) -> None:
    tensor, root = _only(tensors), opts.rootRank
    is_root = call.world.rank == root
    data = read(call.write_via(tensor, tensor)) if is_root else call.write(tensor)
    call.make(call.world.broadcast, data, root=root)


def all_gather(call: Call, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> None:
    call.on_lists("all_gather", [_only(inputs)], _one_per_rank(call, _only(outputs)))
    increment_version(outputs[0])


def all_gather_coalesced(
    call: Call, outputs: Sequence[Tensors], inputs: Tensors, opts: Any
) -> None:
    """`outputs` has a list for each rank, which is shaped like `inputs`."""
    for tensor, *parts in zip(inputs, *_one_per_rank(call, outputs), strict=True):
        all_gather(call, [parts], [tensor], opts)
    call.outputs = [tensor for tensors in outputs for tensor in tensors]


def all_gather_single(call: Call, output: Tensor, input: Tensor, opts: Any) -> None:
    call.transform(call.world.all_gather, read(input), call.write(output))
    increment_version(output)


def all_gather_single_coalesced(call: Call, outputs: Tensors, inputs: Tensors, opts: Any) -> None:
    for output, input in zip(outputs, inputs, strict=True):
        all_gather_single(call, output, input, opts)


def gather(call: Call, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> None:
    parts = _equal_parts(call, _only(outputs)) if call.world.rank == opts.rootRank else []
    call.on_lists("gather", [_only(inputs)], parts, root=opts.rootRank)
    increment_version(parts)


def gather_single(call: Call, output: Tensor, input: Tensor, opts: Any) -> None:
    is_root = call.world.rank == opts.rootRank
    out = call.write(output) if is_root else call.write_via(output, output)
    call.transform(call.world.gather, read(input), out, root=opts.rootRank)
    if is_root:
        increment_version(output)


def scatter(call: Call, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> None:
    parts = _equal_parts(call, _only(inputs)) if call.world.rank == opts.rootRank else []
    call.on_lists("scatter", parts, [_only(outputs)], root=opts.rootRank)


def reduce_scatter(call: Call, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> None:
    for output, parts in zip(outputs, inputs, strict=True):
        if op := native_op(output, opts.reduceOp):
            call.on_lists("reduce_scatter", _one_per_rank(call, parts), [output], op=op)
            increment_version(output)
        else:
            data, counts = read_joined(_one_per_rank(call, parts)), _counts_if_uneven(parts)
            reduce_scatter_single(call, output, data, opts, counts)


def reduce_scatter_single(
    call: Call, output: Tensor, input: Tensor, opts: Any, counts: list[int] | None = None
) -> None:
    data, op = call.read_operand(input, opts.reduceOp)
    out = call.write(output, data.dtype if output.dtype == input.dtype else None)
    call.transform(call.world.reduce_scatter, data, out, op=op, counts=counts)
    increment_version(output)


def reduce_scatter_single_coalesced(
    call: Call, outputs: Tensors, inputs: Tensors, opts: Any
) -> None:
    for output, input in zip(outputs, inputs, strict=True):
        reduce_scatter_single(call, output, input, opts)


def all_to_all(call: Call, outputs: Tensors, inputs: Tensors, opts: Any) -> None:
    call.on_lists("all_to_all", _one_per_rank(call, inputs), _one_per_rank(call, outputs))
    increment_version(outputs)


def all_to_all_single(
    call: Call,
    output: Tensor,
    input: Tensor,
    output_splits: list[int],
    input_splits: list[int],
    opts: Any,
) -> None:
    data, out = read(input), call.write(output)
    if not (input_splits or output_splits):
        check_even_rows(input, call.world.size)
        return call.transform(call.world.all_to_all, data, out)
    sent, received = _counts(call, input, input_splits), _counts(call, output, output_splits)
    call.transform(call.world.all_to_all, data, out, send_counts=sent, recv_counts=received)


def barrier(call: Call, opts: Any) -> None:
    call.make(call.world.barrier)


def send(call: Call, tensors: Tensors, destination: int, tag: int) -> None:
    tensor = _only(tensors)
    call.make(call.world.send, read(call.write_via(tensor, tensor)), destination, tag=_lane(tag))


def recv(call: Call, tensors: Tensors, source: int | None, tag: int) -> None:
    if (out := call.write(tensor := _only(tensors))) is not tensor:
        out.copy_(tensor.detach())  # A shorter send leaves the rest as it was.
    call.make(call.world.recv, out, source, tag=_lane(tag))


def recv_any_source(call: Call, tensors: Tensors, tag: int) -> None:
    recv(call, tensors, None, tag)


def _lane(tag: int) -> int:
    """Tags are signed, and have 32 bits."""
    return tag & 0xFFFFFFFF


def _only(items: Sequence[_T]) -> _T:
    if len(items) != 1:
        raise ValueError(f"the call has {len(items)} sets of tensors; make a call for each")
    return items[0]


def _one_per_rank(call: Call, parts: Sequence[_T]) -> Sequence[_T]:
    if len(parts) != call.world.size:
        raise ValueError(
            f"a list has {len(parts)} items; give one for each of {call.world.size} ranks"
        )
    return parts


def _equal_parts(call: Call, parts: Tensors) -> Tensors:
    if counts := _counts_if_uneven(_one_per_rank(call, parts)):
        raise ValueError(f"the root's tensors have {counts} elements; give them all one size")
    return parts


def _counts_if_uneven(parts: Tensors) -> list[int] | None:
    counts = [part.numel() for part in parts]
    return counts if len(set(counts)) > 1 else None


def _counts(call: Call, tensor: Tensor, splits: Sequence[int]) -> list[int]:
    """The elements of each part of `tensor`. `splits` counts rows, and is empty for equal parts."""
    rows, *row = tensor.shape or (1,)
    splits = splits or [rows // call.world.size] * call.world.size
    if sum(_one_per_rank(call, splits)) != rows or min(splits) < 0:
        raise ValueError(f"a tensor of {rows} rows cannot be split into {list(splits)}")
    return [count * math.prod(row) for count in splits]
