"""Changing a graph so that each bundle runs as one node, if all ranks have it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from .analysis import Analysis, source
from .planning import Bundle, Plan, digest

_BOOL, _INT32, _INT64 = (it.as_datatype_enum for it in (tf.bool, tf.int32, tf.int64))


def rewrite(graph: GraphDef, analysis: Analysis, plans: list[Plan]) -> None:
    for node in analysis.candidates:
        node.attr["place"].i = -1
    builder = _Builder(graph, analysis.candidates[0].device)
    if any(plan.bundles for plan in plans):
        _unchain(builder, analysis)
    for plan in plans:
        agreed = _agree(builder, plan)
        if not plan.bundles:
            # A session would drop it, though a peer may have bundles and wait for this rank's word.
            analysis.nodes[plan.roster[0]].input.append(f"^{agreed}")
        for bundle in plan.bundles:
            _merge(builder, bundle, agreed, plan.roster.index(bundle.nodes[0].name))


class _Builder:
    def __init__(self, graph: GraphDef, device: str) -> None:
        self._graph, self._device = graph, device

    def add(self, op: str, name: str, inputs: Iterable[str], **attributes: Any) -> str:
        """An attribute is an `AttrValue`, or the fields of one."""
        node = self._graph.node.add(name=name, op=op, input=inputs, device=self._device)
        for key, value in attributes.items():
            node.attr[key].CopyFrom(AttrValue(**value) if isinstance(value, dict) else value)
        return name

    def constant(self, name: str, value: Any) -> str:
        tensor = tf.make_tensor_proto(value)
        return self.add("Const", name, [], value={"tensor": tensor}, dtype={"type": tensor.dtype})


def _unchain(builder: _Builder, analysis: Analysis) -> None:
    """Lets candidates overtake one another. Other nodes keep their order with all of them."""
    chained = {
        name: [it for it in earlier if analysis.places[it].is_plain]
        for name, earlier in analysis.chained.items()
    }
    for name in filter(chained.get, analysis.places):
        node, earlier = analysis.nodes[name], chained[name]
        inherited = [edge for it in earlier for edge in _controls(analysis.nodes[it])]
        kept = [edge for edge in _controls(node) if source(edge) not in earlier]
        node.input[:] = [*_data(node), *dict.fromkeys(kept + inherited)]
        ends = (f"^{it}/_and_earlier" if chained[it] else f"^{it}" for it in earlier)
        builder.add("NoOp", f"{name}/_and_earlier", [f"^{name}", *ends])
    for node in analysis.nodes.values():
        for index, edge in enumerate(node.input):
            if edge[0] == "^" and chained.get(edge[1:]):
                node.input[index] = f"{edge}/_and_earlier"


def _agree(builder: _Builder, plan: Plan) -> str:
    """Whether all ranks have the same bundle, for each node of the roster that begins one."""
    digests = {bundle.nodes[0].name: bundle.digest for bundle in plan.bundles}
    own = np.array([digests.get(name, 0) for name in plan.roster], np.int64)
    scope, integers = f"HcomFusion/{digest([plan.group, *plan.roster]):x}", {"type": _INT64}
    bounds = builder.constant(f"{scope}/own", np.stack([own, -own], 1))
    widest = builder.add(
        "HcomAllReduce",
        f"{scope}/agreement",
        [bounds],
        T=integers,
        reduction={"s": b"max"},
        group={"s": plan.group.encode()},
        matching={"s": b"name"},
        fusion={"i": 0},
        fusion_id={"i": -1},
    )
    equal = builder.add("Equal", f"{scope}/equal", [bounds, widest], T=integers)
    axis = builder.constant(f"{scope}/axis", np.int32(1))
    return builder.add("All", f"{scope}/agreed", [equal, axis], Tidx={"type": _INT32})


def _merge(builder: _Builder, bundle: Bundle, agreed: str, index: int) -> None:
    first, flag = bundle.nodes[0], {"type": _BOOL}
    name = f"{first.name}/fused_{bundle.digest:x}"
    place = builder.constant(f"{name}/index", np.int32(index))
    choice = builder.add(
        "Gather", f"{name}/choice", [agreed, place], Tparams=flag, Tindices={"type": _INT32}
    )
    switch = builder.add("Switch", f"{name}/switch", [choice, choice], T=flag)
    apart = builder.add("Identity", f"{name}/apart", [switch], T=flag)
    together = builder.add("Identity", f"{name}/together", [f"{switch}:1"], T=flag)

    controls = dict.fromkeys(edge for node in bundle.nodes for edge in _controls(node))
    shared = ("group", "matching", "reduction", "root_rank", "rank_size", "rank")
    builder.add(
        "HcomFused",
        name,
        [*(edge for node in bundle.nodes for edge in _data(node)), *controls, f"^{together}"],
        kind={"s": first.op.encode()},
        Tin={"list": {"type": [it for node in bundle.nodes for it in _input_types(node)]}},
        T={"list": {"type": [it for node in bundle.nodes for it in _output_types(node)]}},
        **{key: first.attr[key] for key in shared if key in first.attr},
    )
    port = 0
    for node in bundle.nodes:
        outputs = len(_output_types(node))
        _replace(builder, node, apart, name, port)
        port += outputs


def _replace(builder: _Builder, node: NodeDef, apart: str, fused: str, first_port: int) -> None:
    """Turns a node into the choice between its own outputs and the merged node's."""
    types = _output_types(node)
    alone = builder.add(node.op, f"{node.name}/_alone", [*node.input, f"^{apart}"], **node.attr)
    choices = [[f"{alone}:{it}", f"{fused}:{first_port + it}"] for it in range(len(types))]
    node.ClearField("attr")
    if len(types) == 1:
        node.op, node.input[:] = "Merge", choices[0]
        node.attr["T"].type, node.attr["N"].i = types[0], 2
    else:
        node.op = "IdentityN"
        node.input[:] = [
            builder.add("Merge", f"{node.name}/_{port}", inputs, T={"type": dtype}, N={"i": 2})
            for port, (inputs, dtype) in enumerate(zip(choices, types, strict=True))
        ]
        node.attr["T"].list.type[:] = types


def _data(node: NodeDef) -> list[str]:
    return [edge for edge in node.input if edge[0] != "^"]


def _controls(node: NodeDef) -> list[str]:
    return [edge for edge in node.input if edge[0] == "^"]


def _output_types(node: NodeDef) -> list[int]:
    return list(node.attr["T"].list.type) if node.op == "HcomBroadcast" else [node.attr["T"].type]


def _input_types(node: NodeDef) -> list[int]:
    return _output_types(node) + ([_INT64] if node.op == "HcomAllToAllVC" else [])
