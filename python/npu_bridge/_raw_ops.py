"""Registers the native ops with TensorFlow, and has it write their Python functions."""

import atexit
from typing import Any

from tensorflow.core.framework import op_def_pb2
from tensorflow.python.framework import _pywrap_python_op_gen, op_def_registry

from hccl import _native
from hccl._exit import script_has_failed


def _load() -> dict[str, Any]:
    # As `tf.load_op_library` does, which sees only what a library registers while being loaded.
    ops = op_def_pb2.OpList(op=[op_def_registry.get(name) for name in _native.tf_register()])
    names: dict[str, Any] = {"__name__": __name__}
    exec(_pywrap_python_op_gen.GetPythonWrappers(ops.SerializeToString()), names)
    return {op.name: names[op.name].__wrapped__ for op in ops.op}


@atexit.register
def _finish_sends() -> None:
    # After an uncaught exception, a rank should die and be named, not wait for its peers.
    if not script_has_failed():
        _native.tf_finish_sends()


#: Each op's function, by the op's name.
OPS = _load()
