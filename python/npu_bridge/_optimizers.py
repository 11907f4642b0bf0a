"""Making an existing optimizer all-reduce its gradients, be it TensorFlow 1's or Keras's."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from ._autograph import unconverted
from ._replicas import AllReduce

_STATE = "_npu_distribution"


@dataclass
class _State:
    all_reduce: AllReduce
    #: While a loss-scaling optimizer around this one hands it gradients that are reduced already.
    is_paused: bool = False


def distribute(optimizer: Any, all_reduce: AllReduce) -> None:
    """A second call replaces the first, so that no gradient is summed twice."""
    is_v1 = isinstance(optimizer, tf.compat.v1.train.Optimizer)
    if not is_v1:
        # Keras's loss-scaling optimizers reduce as their inner one does.
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if is_distributed(optimizer):
        getattr(optimizer, _STATE).all_reduce = all_reduce
        return
    state = _State(all_reduce)

    def pairs_from(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *values, **named: state.all_reduce.of_pairs(method(*values, **named))

    def gradients_to(apply: Callable[..., Any]) -> Callable[..., Any]:
        return lambda grads, *values, **named: apply(
            grads if state.is_paused else state.all_reduce.of_gradients(grads), *values, **named
        )

    if is_v1:
        _wrap(optimizer, "compute_gradients", pairs_from)
    elif is_keras_3(optimizer):
        _wrap(optimizer, "apply", gradients_to)
        _reduce_before_checking_for_overflow()
    elif hasattr(optimizer, "aggregate_gradients"):  # Keras 2.
        _wrap(optimizer, "aggregate_gradients", pairs_from)
    elif hasattr(optimizer, "_aggregate_gradients"):  # Its legacy optimizers.
        _wrap(optimizer, "_aggregate_gradients", pairs_from)
    else:
        raise TypeError(
            f"the optimizer is {optimizer!r}; pass an optimizer object of Keras or of "
            "tf.compat.v1.train"
        )
    setattr(optimizer, _STATE, state)


def is_distributed(optimizer: Any) -> bool:
    return hasattr(optimizer, _STATE)


def is_keras_3(optimizer: Any) -> bool:
    return hasattr(optimizer, "stateless_apply")


def _wrap(owner: Any, name: str, wrapper: Callable[..., Callable[..., Any]]) -> None:
    method = getattr(owner, name)
    setattr(owner, name, unconverted(functools.wraps(method)(wrapper(method))))


@functools.cache
def _reduce_before_checking_for_overflow() -> None:
    """Otherwise a rank that overflows would skip its inner optimizer, and the others would wait.

    It changes Keras's class, because `compile` makes an instance of its own for `mixed_float16`.
    """
    import keras

    def reducing_first(apply: Callable[..., Any]) -> Callable[..., Any]:
        def reduce_and_apply(self: Any, grads: Any, *values: Any, **named: Any) -> Any:
            state = getattr(self.inner_optimizer, _STATE, None)
            if state is None:
                return apply(self, grads, *values, **named)
            state.is_paused = True
            try:
                return apply(self, state.all_reduce.of_gradients(grads), *values, **named)
            finally:
                state.is_paused = False

        return reduce_and_apply

    _wrap(keras.optimizers.LossScaleOptimizer, "apply", reducing_first)
