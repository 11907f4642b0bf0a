"""Reading the collectives of a compiled computation from its text."""

import functools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy

Groups = tuple[tuple[int, ...], ...]

INSTRUCTION = re.compile(
    r"^ *(?:ROOT )?\S+ = (\([^=]*(?:index=[^=]*)*\)|\S+) "
    r"(all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\((.*)",
    re.MULTILINE,
)
ARRAY = re.compile(r"[a-z]+(\d*)\w*\[(.*?)\]")
LISTED = re.compile(r"\{((?:\{[\d,]+\},? ?)*)\}")
IOTA = re.compile(r"\[(\d+),\d+\]<=(\[[\d,]+\](?:T\([\d,]+\))?)")
MESH = re.compile(r"mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}")


class Collective(NamedTuple):
    kind: str
    # Places in the computation's list of devices.
    groups: Groups
    # The largest count that JAX gives MPI, and what it counts.
    amount: int
    unit: str


def collectives(module: str, devices: int) -> Iterator[Collective]:
    for shape, kind, rest in INSTRUCTION.findall(module):
        attributes = rest.partition(", metadata=")[0]
        # A permutation names no groups: it runs on the communicator of all devices.
        text = attributes.partition("replica_groups=")[2] or "{}"
        groups = replica_groups(text)
        if sum(map(len, groups)) < devices:
            # These number replicas, of which there is one. Only a channel joins its devices.
            places = tuple(range(devices))
            groups = (places,) if "channel_id=" in attributes else tuple(zip(places))
        in_bytes = kind in ("all-to-all", "collective-permute")
        sizes = (
            math.prod(_numbers(lengths)) * (max(int(bits or 8) // 8, 1) if in_bytes else 1)
            for bits, lengths in ARRAY.findall(shape)
        )
        amount = max(sizes, default=0) // (len(groups[0]) if kind == "all-gather" else 1)
        yield Collective(kind, groups, amount, "bytes" if in_bytes else "elements")


def replica_groups(text: str) -> Groups:
    """The groups at the start of `text`, in any of XLA's three notations."""
    for notation, read in (LISTED, _listed), (IOTA, _iota), (MESH, _mesh):
        if found := notation.match(text):
            return read(*found.groups(""))
    raise NotImplementedError(
        f"hccl cannot check the groups of devices in `{text}`; use a supported version of JAX"
    )


@functools.cache
def _listed(groups: str) -> Groups:
    return tuple(tuple(_numbers(it)) for it in re.findall(r"\{(.*?)\}", groups))


@functools.cache
def _iota(count: str, order: str) -> Groups:
    return tuple(map(tuple, numpy.reshape(_order(order), (int(count), -1)).tolist()))


@functools.cache
def _mesh(axes: str, order: str, along: str) -> Groups:
    sizes = {name: int(size) for name, size in re.findall(r"'(.*?)'=(\d+)", axes)}
    places = _order(order) if order else range(math.prod(sizes.values()))
    offsets, firsts = [0], list(range(len(places)))
    # `'x':(2)4` is the factor 4 of the axis, after a leading factor 2.
    for name, before, part in re.findall(r"'(.*?)'(?::\((\d+)\)(\d+))?", along):
        size = int(part or sizes[name])
        from_here = math.prod(list(sizes.values())[list(sizes).index(name) :])
        stride = from_here // (int(before or 1) * size)
        offsets = [offset + step * stride for offset in offsets for step in range(size)]
        firsts = [first for first in firsts if first // stride % size == 0]
    return tuple(tuple(places[first + offset] for offset in offsets) for first in firsts)


def _order(text: str) -> list[int]:
    """`0,2,1,3`, which may also be written `[2,2]T(1,0)`."""
    if not text.startswith("["):
        return _numbers(text)
    shape, _, axes = map(_numbers, text.partition("T"))
    places: Any = numpy.arange(math.prod(shape)).reshape(shape)
    return [int(it) for it in (places.transpose(axes) if axes else places).flat]


def _numbers(text: str) -> list[int]:
    return [int(it) for it in re.findall(r"\d+", text)]
