"""Sorting the nodes that ask to be merged into bundles."""

import bisect
import hashlib
import itertools
from collections import defaultdict
from dataclasses import dataclass

from tensorflow.core.framework.node_def_pb2 import NodeDef

from hccl import _native

from .analysis import Analysis

_BY_SPLIT = 1

#: The attributes that a bundle's nodes share.
_KIND = ("fusion", "reduction", "root_rank", "rank_size", "rank")


@dataclass
class Bundle:
    """Nodes of one kind, none of which depends on another."""

    nodes: list[NodeDef]
    level: int

    @property
    def digest(self) -> int:
        return digest([str(self.level), *(node.name for node in self.nodes)])


@dataclass
class Plan:
    group: str
    #: The names of the group's nodes that ask to be merged, which are the same on every rank.
    roster: list[str]
    bundles: list[Bundle]


def digest(names: list[str]) -> int:
    """A positive `int64`."""
    return int.from_bytes(hashlib.sha256("\n".join(names).encode()).digest()[:7]) + 1


def plan(analysis: Analysis) -> list[Plan]:
    groups = defaultdict(list)
    for node in analysis.candidates:
        if not analysis.places[node.name].loops:
            groups[node.attr["group"].s.decode()].append(node)
    return [_plan(name, nodes, analysis) for name, nodes in groups.items() if len(nodes) > 1]


def _plan(group: str, nodes: list[NodeDef], analysis: Analysis) -> Plan:
    gradients = [node for node in nodes if node.attr["fusion"].i == _BY_SPLIT]
    sizes = [max(node.attr["size"].i, 0) for node in gradients]
    segments = dict(zip((it.name for it in gradients), _segments(group, sizes), strict=True))
    bundles: dict[object, Bundle] = {}
    for node in nodes:
        place = analysis.places[node.name]
        # A large one would gain nothing, and would have to wait for the others' inputs.
        if place.is_plain and node.attr["size"].i <= _native.TF_MOST_FUSED_BYTES:
            kind = [node.attr[it].SerializeToString() for it in _KIND if it in node.attr]
            hint = segments.get(node.name, node.attr["fusion_id"].i)
            key = (node.op, *kind, hint, place.level)
            bundles.setdefault(key, Bundle([], place.level)).nodes.append(node)
    merged = [bundle for bundle in bundles.values() if len(bundle.nodes) > 1]
    return Plan(group, sorted(node.name for node in nodes), merged)


def _segments(group: str, sizes: list[int]) -> list[int]:
    """The segment of each gradient, given their bytes."""
    strategy = _native.tf_split(group)
    if isinstance(strategy[0], int):
        return [bisect.bisect_left(strategy, index) for index in range(len(sizes))]
    ends = [sum(sizes) * share / 100 for share in itertools.accumulate(strategy)][:-1]
    # A gradient belongs where its middle is.
    pairs = zip(sizes, itertools.accumulate(sizes), strict=True)
    return [bisect.bisect_left(ends, end - size / 2) for size, end in pairs]
