"""Which of a graph's nodes ask to be merged, and which of those could run at the same moment."""

import re
from dataclasses import dataclass
from graphlib import TopologicalSorter

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

#: In the names of nodes that were inlined from a loop or a branch.
_IN_BODY = re.compile(r"/(then|else|body|cond|branch\d+)/_\d+/")


def source(edge: str) -> str:
    """The node that an input such as `^name` or `name:1` comes from."""
    return edge.lstrip("^").partition(":")[0]


@dataclass(frozen=True)
class Place:
    """What lies on the paths to a node."""

    #: The most of our ops on any of them. No path joins two ops of one level.
    level: int = 0
    #: The loops around it, and the conditions that it runs under, each with its number of loops.
    loops: int = 0
    conditions: frozenset[tuple[int, str, str]] = frozenset()
    #: What a peer sends may depend on anything.
    follows_receive: bool = False

    @property
    def is_plain(self) -> bool:
        return not (self.loops or self.conditions or self.follows_receive)


class Analysis:
    def __init__(self, graph: GraphDef, fetched: set[str], preserved: set[str]) -> None:
        self.nodes: dict[str, NodeDef] = {node.name: node for node in graph.node}
        # A function runs all of its stateful nodes, and a session only those that it needs.
        is_function = any(node.op in ("_Arg", "_Retval") for node in graph.node)
        running = self.nodes if is_function else self._needed(fetched, preserved - fetched)
        #: Those that will run and ask to be merged, in the order that they were built.
        self.candidates: list[NodeDef] = sorted(
            (self.nodes[name] for name in running if _asks_to_merge(self.nodes[name])),
            key=lambda node: (node.attr["place"].i, node.name),
        )
        #: The candidates that each follows only because `tf.function` keeps stateful ops in order.
        self.chained: dict[str, list[str]] = {node.name: [] for node in self.candidates}
        for node in self.candidates if is_function else []:
            earlier = (edge[1:] for edge in node.input if edge.startswith("^"))
            self.chained[node.name] = [name for name in earlier if name in self.chained]
        self.places: dict[str, Place] = {}
        if self.candidates:
            order = TopologicalSorter({name: self._sources(name) for name in self.nodes})
            for name in order.static_order():
                self.places[name] = self._place(self.nodes[name])

    def _needed(self, fetched: set[str], fed: set[str]) -> set[str]:
        needed, pending = set(), [name for name in fetched if name in self.nodes]
        while pending:
            name = pending.pop()
            if name not in needed and name not in fed:
                needed.add(name)
                pending.extend(map(source, self.nodes[name].input))
        return needed

    def _sources(self, name: str) -> list[str]:
        """Without the edges that close loops."""
        sources = map(source, self.nodes[name].input)
        return [it for it in sources if not self.nodes[it].op.endswith("NextIteration")]

    def _place(self, node: NodeDef) -> Place:
        edges = [edge for edge in node.input if source(edge) in self.places]
        before = [self._after(edge, node) for edge in edges]
        if not before:
            return Place()
        loops = max(place.loops for place in before)
        conditions = frozenset().union(*(place.conditions for place in before))
        if node.op.endswith("Merge"):
            data = (it for it, edge in zip(before, edges, strict=True) if edge[0] != "^")
            conditions = conditions.intersection(*(place.conditions for place in data))
        elif node.op.endswith("Enter"):
            loops += 1
        elif node.op.endswith("Exit"):
            loops -= 1
            conditions = frozenset(it for it in conditions if it[0] <= loops)
        follows_receive = any(place.follows_receive for place in before)
        return Place(max(place.level for place in before), loops, conditions, follows_receive)

    def _after(self, edge: str, consumer: NodeDef) -> Place:
        node = self.nodes[source(edge)]
        place = self.places[node.name]
        if node.op in ("Switch", "RefSwitch", "_SwitchN"):
            branch = (place.loops, node.input[1], edge.partition(":")[2] or "0")
            return Place(
                place.level, place.loops, place.conditions | {branch}, place.follows_receive
            )
        is_chain = edge[0] == "^" and node.name in self.chained.get(consumer.name, ())
        if not node.op.startswith("Hcom") or (is_chain and place.is_plain):
            return place
        follows_receive = place.follows_receive or node.op == "HcomReceive"
        return Place(place.level + 1, place.loops, place.conditions, follows_receive)


def _asks_to_merge(node: NodeDef) -> bool:
    """The pass runs more than once, and takes the place away from each node that it has seen."""
    has_hints = node.op.startswith("Hcom") and "place" in node.attr and "fusion" in node.attr
    is_new = has_hints and node.attr["fusion"].i != 0 and node.attr["place"].i >= 0
    return is_new and not _IN_BODY.search(node.name)
