"""A send and a receive as each other's gradients.

TensorFlow differentiates along tensors, but a send has no output and a receive no input. So each
is given one that carries no data.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

Send = Callable[[tf.Tensor], tf.Operation | None]
Receive = Callable[[], tf.Tensor]


def send(tensor: tf.Tensor, forward: Send, backward: Receive) -> tf.Tensor:
    """A zero, whose gradient by `tensor` is what `backward` receives."""

    def sending(tensor: tf.Tensor) -> tuple[tf.Tensor, Any]:
        with _after(forward(tensor)):
            zero = tf.identity(tf.zeros([], tensor.dtype))

        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            # A session would leave out this send, and those that `upstream` comes after.
            with tf.control_dependencies([tf.identity(zero), tf.identity(upstream)]):
                return backward()

        return zero, gradient

    return tf.custom_gradient(sending)(tensor)


def receive(sources: list[tf.Tensor], forward: Receive, backward: Send) -> tf.Tensor:
    """What `forward` receives. Its gradients by `sources` are zeroes, once `backward` has sent."""

    def receiving(*sources: tf.Tensor) -> tuple[tf.Tensor, Any]:
        received = forward()

        def gradient(upstream: tf.Tensor) -> list[tf.Tensor]:
            with tf.control_dependencies([tf.identity(received)]):
                sent = backward(upstream)
            with _after(sent):
                return [tf.identity(tf.zeros_like(it)) for it in sources]

        return received, gradient

    return tf.custom_gradient(receiving)(*sources)


def _after(sent: tf.Operation | None) -> Any:
    """An eager send is no operation."""
    return tf.control_dependencies([] if sent is None else [sent])
