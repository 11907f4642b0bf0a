"""Keeping AutoGraph out of this package."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import tensorflow as tf

_P = ParamSpec("_P")
_R = TypeVar("_R")


def unconverted(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Spares `tf.function` from rewriting code that never branches on a tensor."""
    wrapped: Callable[_P, _R] = tf.autograph.experimental.do_not_convert(function)
    return wrapped
