"""A pass of TensorFlow's graph optimizer, which merges nodes as their fusion hints ask.

Each rank plans from its own graph, in which nodes may depend on one another in other ways than in
its peers'. So the nodes stay in the graph beside their merged form, and at each run one small
AllReduce picks the merged form wherever all ranks have planned it alike.
"""

import os
import sys
import warnings
from pathlib import Path

from tensorflow.core.framework.graph_pb2 import GraphDef

from hccl import _native

from .analysis import Analysis, source
from .planning import plan
from .rewriting import rewrite


def install() -> None:
    """Adds the pass, unless there may be another plug-in's, since TensorFlow aborts on a second."""
    plugins = [it for path in sys.path for it in Path(path, "tensorflow-plugins").glob("*.so")]
    if plugins or os.environ.get("TF_PLUGGABLE_DEVICE_LIBRARY_PATH"):
        warnings.warn("TensorFlow has other plug-ins, so no nodes will be fused", stacklevel=2)
    else:
        _native.tf_add_pass(os.fsencode(_native.__file__), _optimize)


def _optimize(serialized: bytes, fetched: list[str], preserved: list[str]) -> bytes:
    graph = GraphDef.FromString(serialized)
    analysis = Analysis(graph, set(map(source, fetched)), set(map(source, preserved)))
    if not analysis.candidates:
        return serialized
    rewrite(graph, analysis, plan(analysis))
    return bytes(graph.SerializeToString())
