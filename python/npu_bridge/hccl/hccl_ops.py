"""HCCL's operators as TensorFlow ops, for eager code, `tf.function` and `tf.compat.v1` graphs.

Eager calls meet their counterparts on the other ranks in order. The nodes of a graph meet by name,
so every rank builds a group's ops alike. All ranks are numbered within `group`.

`fusion` says which nodes may travel as one: 0 for none, 1 by the group's split strategy (only for
`allreduce`), or 2 with those of the same `fusion_id`. It never changes what an op returns.
"""

import functools
import itertools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import tensorflow as tf

from hccl.manage.api import WORLD

from .. import _fusion as _fusion_pass
from .._autograph import unconverted
from .._raw_ops import OPS
from . import _transfer_gradients, _types

__all__ = [
    "all_to_all_v",
    "all_to_all_v_c",
    "allgather",
    "allreduce",
    "broadcast",
    "receive",
    "reduce",
    "reduce_scatter",
    "send",
]

#: A tensor, or what converts to one: a variable, a NumPy array or nested lists.
TensorLike = Any

_P = ParamSpec("_P")
_R = TypeVar("_R")

#: Numbers the nodes in the order that they are built.
_PLACES = itertools.count()

#: Added to a tag for its gradient, which must not meet the script's own sends the other way.
_GRADIENT_TAGS = 2**62

_fusion_pass.install()


def _group_first_or_last(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Also accepts `fusion, fusion_id, group`, the order in some releases of the Ascend adapter."""
    place = function.__code__.co_varnames.index("group")

    @functools.wraps(function)
    def either(*values: Any, **named: Any) -> _R:
        others = values[place:]
        if not 1 <= len(others) <= 3 or isinstance(others[0], str):
            return function(*values, **named)
        renamed = dict(zip(("fusion", "fusion_id", "group"), others, strict=False))
        return function(*values[:place], **renamed, **named)

    return either


@unconverted
def allreduce(
    tensor: TensorLike, reduction: str, fusion: int = 1, fusion_id: int = -1, group: str = WORLD
) -> tf.Tensor:
    """Every rank gets the `"sum"`, `"prod"`, `"max"` or `"min"` of all ranks' tensors."""
    hints = _fusion(fusion, fusion_id, allowed=(0, 1, 2))
    return _collective("HcomAllReduce", group, tensor, reduction=_reduction(reduction), **hints)


@unconverted
@_group_first_or_last
def allgather(
    tensor: TensorLike, rank_size: int, group: str = WORLD, fusion: int = 0, fusion_id: int = -1
) -> tf.Tensor:
    """Every rank gets the tensors of all `rank_size` ranks, joined along the first axis."""
    tensor, ranks = tf.convert_to_tensor(tensor), _integer("rank_size", rank_size, least=1)
    rows, hints = _rows(tensor), _fusion(fusion, fusion_id)
    result = _collective("HcomAllGather", group, tensor, rank_size=ranks, **hints)
    return _with_rows(result, tensor, None if rows is None else rows * ranks)


@unconverted
def broadcast(
    tensor: Sequence[TensorLike],
    root_rank: int,
    fusion: int = 2,
    fusion_id: int = 0,
    group: str = WORLD,
) -> list[tf.Tensor]:
    """Every rank gets the root's list of tensors, whose types may differ.

    The others' tensors give only the shapes and types. No variable is changed.
    """
    if not isinstance(tensor, list | tuple):
        raise TypeError(f"tensor is a {type(tensor).__name__}; pass a list, as in [tensor]")
    root, hints = _integer("root_rank", root_rank), _fusion(fusion, fusion_id)
    tensors = [tf.convert_to_tensor(each) for each in tensor]
    if not tensors:
        return []
    return list(_collective("HcomBroadcast", group, tensors, root_rank=root, **hints))


@unconverted
def reduce(
    tensor: TensorLike,
    reduction: str,
    root_rank: int,
    fusion: int = 0,
    fusion_id: int = -1,
    group: str = WORLD,
) -> tf.Tensor:
    """The root gets the reduction of all ranks' tensors, and the others get zeroes."""
    root, hints = _integer("root_rank", root_rank), _fusion(fusion, fusion_id)
    reduction = _reduction(reduction)
    return _collective("HcomReduce", group, tensor, reduction=reduction, root_rank=root, **hints)


@unconverted
@_group_first_or_last
def reduce_scatter(
    tensor: TensorLike,
    reduction: str,
    rank_size: int,
    group: str = WORLD,
    fusion: int = 0,
    fusion_id: int = -1,
) -> tf.Tensor:
    """Cuts the reduction into `rank_size` equal parts along the first axis, one for each rank."""
    tensor, ranks = tf.convert_to_tensor(tensor), _integer("rank_size", rank_size, least=1)
    rows, reduction, hints = _rows(tensor), _reduction(reduction), _fusion(fusion, fusion_id)
    if rows is not None and rows % ranks:
        raise ValueError(
            f"the tensor's first axis has length {rows}; pad it to a multiple of {ranks}"
        )
    result = _collective(
        "HcomReduceScatter", group, tensor, reduction=reduction, rank_size=ranks, **hints
    )
    return _with_rows(result, tensor, None if rows is None else rows // ranks)


@unconverted
def send(
    tensor: TensorLike,
    sr_tag: int,
    dest_rank: int,
    group: str = WORLD,
    *,
    differentiable: bool = False,
) -> tf.Operation | tf.Tensor | None:
    """Sends a copy to the `receive` with the same tag, without waiting for it.

    In a graph it returns the operation, which a session runs only if it is fetched or depended on.
    If `differentiable`, it returns a scalar zero to add to the loss. That zero's gradient by
    `tensor` is the one that the receiver sends back.
    """
    tag, destination = _integer("sr_tag", sr_tag), _integer("dest_rank", dest_rank)
    if not differentiable:
        return _op("HcomSend", group, tensor, sr_tag=tag, dest_rank=destination)
    tensor = tf.convert_to_tensor(tensor)
    shape, dtype = tensor.shape, tensor.dtype
    back = _gradient_tag(tag, dtype)
    if not shape.is_fully_defined():
        raise ValueError(f"the tensor's shape is {shape}; fix its gradient's with tf.ensure_shape")
    return _transfer_gradients.send(
        tensor,
        forward=lambda it: send(it, tag, destination, group),
        backward=lambda: receive(shape, dtype, back, destination, group),
    )


@unconverted
def receive(
    shape: Sequence[int] | tf.TensorShape,
    data_type: Any,
    sr_tag: int,
    src_rank: int,
    group: str = WORLD,
    *,
    sources: Sequence[TensorLike] = (),
) -> tf.Tensor:
    """The tensor that `src_rank` sends with the same tag. Tags match in any order.

    The result counts as depending on `sources`. Taking a gradient by one of them sends the
    result's gradient back, to a `send` that is `differentiable`.
    """
    known, dtype = tf.TensorShape(shape), tf.as_dtype(data_type)
    tag, source = _integer("sr_tag", sr_tag), _integer("src_rank", src_rank)
    if not known.is_fully_defined():
        raise ValueError(f"shape is {known}; give the length of every axis")

    def forward() -> tf.Tensor:
        result = _op(
            "HcomReceive", group, T=dtype, shape=known.as_list(), sr_tag=tag, src_rank=source
        )
        result.set_shape(known)
        return result

    tensors = [tf.convert_to_tensor(it) for it in tf.nest.flatten(sources)]
    if not tensors:
        return forward()
    back = _gradient_tag(tag, dtype, *(it.dtype for it in tensors))
    return _transfer_gradients.receive(tensors, forward, lambda it: send(it, back, source, group))


@unconverted
def all_to_all_v(
    send_data: TensorLike,
    send_counts: TensorLike,
    send_displacements: TensorLike,
    recv_counts: TensorLike,
    recv_displacements: TensorLike,
    group: str = WORLD,
) -> tf.Tensor:
    """Sends each rank a block of the flattened data, and returns a vector of the blocks received.

    Counts and displacements are in elements, one for each rank. Gaps in the result are zeroes.
    """
    layout = map(_counts, (send_counts, send_displacements, recv_counts, recv_displacements))
    result = _collective("HcomAllToAllV", group, send_data, *layout)
    result.set_shape([None])
    return result


@unconverted
def all_to_all_v_c(
    send_data: TensorLike,
    send_count_matrix: TensorLike,
    rank: int,
    fusion: int = 0,
    fusion_id: int = -1,
    group: str = WORLD,
) -> tf.Tensor:
    """As `all_to_all_v` with packed blocks, where rank `i` sends rank `j` `matrix[i][j]` elements.

    All ranks give the same matrix, and each its own `rank`.
    """
    matrix, hints = _counts(send_count_matrix), _fusion(fusion, fusion_id)
    rank = _integer("rank", rank)
    result = _collective("HcomAllToAllVC", group, send_data, matrix, rank=rank, **hints)
    result.set_shape([None])
    return result


def _collective(kind: str, group: str, *inputs: Any, **attributes: Any) -> Any:
    if tf.executing_eagerly():
        matching = "order"
    elif tf.compat.v1.executing_eagerly_outside_functions():
        matching = "name"
    else:
        # Only here may a loop run beside itself, for several iterations of one around it.
        matching = "frame"
    if matching != "order" and attributes.get("fusion"):
        first = inputs[0] if kind == "HcomBroadcast" else tf.convert_to_tensor(inputs[0])
        # Each rank has its own length of data for an all-to-all.
        size = -1 if kind == "HcomAllToAllVC" else _bytes(tf.nest.flatten(first))
        inputs, attributes = (
            (first, *inputs[1:]),
            {**attributes, "place": next(_PLACES), "size": size},
        )
    return _op(kind, group, *inputs, matching=matching, **attributes)


def _bytes(tensors: list[tf.Tensor]) -> int:
    """-1 unless all their shapes are known."""
    if not all(tensor.shape.is_fully_defined() for tensor in tensors):
        return -1
    return sum(tensor.shape.num_elements() * tensor.dtype.size for tensor in tensors)


def _op(kind: str, group: str, *inputs: Any, **attributes: Any) -> Any:
    if not isinstance(group, str):
        raise TypeError(f"group is {group!r}; give its name")
    if kind == "HcomReceive":
        dtypes = [attributes["T"]]
    elif kind == "HcomBroadcast":
        dtypes = [tensor.dtype for tensor in inputs[0]]
    else:
        inputs = (tf.convert_to_tensor(inputs[0]), *inputs[1:])
        dtypes = [inputs[0].dtype]
    _types.check(dtypes, reduces="reduction" in attributes)
    name = kind
    if group != WORLD:
        # TensorFlow numbers nodes of one name, and ranks outside a group build none of its ops.
        scope = re.sub(r"[^A-Za-z0-9_-]", lambda found: f".{ord(found[0]):x}", group)
        name = f"group.{scope}/{kind}"
    return OPS[kind](*inputs, group=group, name=name, **attributes)


def _integer(name: str, value: int, least: int = 0, most: int = 2**63 - 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; it must be an integer") from None
    if not least <= number <= most:
        limit = f"at least {least}" if number < least else f"at most {most}"
        raise ValueError(f"{name} is {number}; it must be {limit}")
    return number


def _gradient_tag(tag: int, *dtypes: tf.DType) -> int:
    for dtype in dtypes:
        if not dtype.is_floating:
            raise TypeError(f"a tensor of {dtype.name} has no gradient; use a floating-point type")
    return _integer("sr_tag", tag, most=_GRADIENT_TAGS - 1) + _GRADIENT_TAGS


def _reduction(reduction: str) -> str:
    if reduction not in ("sum", "prod", "max", "min"):
        raise ValueError(f"reduction is {reduction!r}; use 'sum', 'prod', 'max' or 'min'")
    return reduction


def _fusion(fusion: int, fusion_id: int, allowed: tuple[int, ...] = (0, 2)) -> dict[str, int]:
    fusion = _integer("fusion", fusion)
    if fusion not in allowed:
        raise ValueError(f"fusion is {fusion}; for this operator it must be one of {allowed}")
    return {"fusion": fusion, "fusion_id": _integer("fusion_id", fusion_id, -1, 2**31 - 1)}


def _counts(counts: TensorLike) -> tf.Tensor:
    tensor = tf.convert_to_tensor(counts, dtype_hint=tf.int64)
    if not tensor.dtype.is_integer:
        raise TypeError(f"counts and displacements must be integers, not {tensor.dtype.name}")
    return tf.cast(tensor, tf.int64)


def _rows(tensor: tf.Tensor) -> int | None:
    """The length of the first axis, if that is known."""
    if tensor.shape.rank == 0:
        raise ValueError("the tensor is a scalar; give it an axis")
    rows: int | None = tf.compat.dimension_value(tensor.shape[0])
    return rows


def _with_rows(result: tf.Tensor, like: tf.Tensor, rows: int | None) -> tf.Tensor:
    if not tf.executing_eagerly():
        result.set_shape(tf.TensorShape([rows]).concatenate(like.shape[1:]))
    return result
