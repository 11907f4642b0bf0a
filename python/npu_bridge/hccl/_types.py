"""The types that the ops take. TensorFlow's grammar for ops cannot list the 8-bit floats."""

from collections.abc import Iterable

import tensorflow as tf

_REDUCIBLE = [
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"),
]
_MOVABLE = ["bool", *_REDUCIBLE]


def check(dtypes: Iterable[tf.DType], reduces: bool) -> None:
    """Raises what TensorFlow does for a type that an op does not list."""
    verb, allowed = ("reduced", _REDUCIBLE) if reduces else ("sent", _MOVABLE)
    for name in (dtype.base_dtype.name for dtype in dtypes):
        if name not in allowed:
            message = f"a tensor of {name} cannot be {verb}; cast it to one of {', '.join(allowed)}"
            if tf.executing_eagerly():
                raise tf.errors.InvalidArgumentError(None, None, message)
            raise TypeError(message)
