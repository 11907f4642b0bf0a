"""The activation that scripts take from Ascend's adapter."""

from typing import Any

import tensorflow as tf

__all__ = ["gelu"]


def gelu(x: Any) -> tf.Tensor:
    """GELU, in its approximation by `tanh`."""
    return tf.nn.gelu(x, approximate=True)
