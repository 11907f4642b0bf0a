"""The arithmetic of loss scaling, on gradients that may be sparse or `None`."""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf


def scaled(value: Any, scale: Any) -> Any:
    return _combined(tf.multiply, value, scale)


def unscaled(value: Any, scale: Any) -> Any:
    return _combined(tf.divide, value, scale)


def are_finite(gradients: Iterable[Any]) -> tf.Tensor:
    tensors = (it.values if isinstance(it, tf.IndexedSlices) else it for it in gradients)
    flags = [tf.reduce_all(tf.math.is_finite(it)) for it in tensors if it is not None]
    return tf.reduce_all([True, *flags])


def _combined(operation: Callable[..., tf.Tensor], value: Any, scale: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, tf.IndexedSlices):
        values = _combined(operation, value.values, scale)
        return tf.IndexedSlices(values, value.indices, value.dense_shape)
    value = tf.convert_to_tensor(value)
    # A scale may be beyond the range of 16 bits.
    wide = tf.float64 if value.dtype == tf.float64 else tf.float32
    return tf.cast(operation(tf.cast(value, wide), tf.cast(scale, wide)), value.dtype)
