"""The choice of the number by which `NPULossScaleOptimizer` multiplies the loss."""

import abc

import tensorflow as tf

__all__ = ["ExponentialUpdateLossScaleManager", "FixedLossScaleManager", "LossScaleManager"]


class LossScaleManager(tf.Module, metaclass=abc.ABCMeta):  # type: ignore[misc]
    #: Whether a step is skipped if a gradient is not finite.
    enable_overflow_check = True

    @abc.abstractmethod
    def get_loss_scale(self) -> tf.Tensor:
        """The scale, as a `float32` scalar."""

    @abc.abstractmethod
    def update_loss_scale(self, finite_grads: tf.Tensor) -> tf.Operation | None:
        """An op that takes note of whether a step's gradients were all finite."""


class FixedLossScaleManager(LossScaleManager):
    """A scale that never changes."""

    def __init__(self, loss_scale: float, enable_overflow_check: bool = True) -> None:
        super().__init__()
        self._scale = _checked_scale("loss_scale", loss_scale)
        self.enable_overflow_check = enable_overflow_check

    def get_loss_scale(self) -> tf.Tensor:
        return tf.constant(self._scale, tf.float32)

    def update_loss_scale(self, finite_grads: tf.Tensor) -> tf.Operation | None:
        return tf.no_op()


class ExponentialUpdateLossScaleManager(LossScaleManager):
    """A scale that grows after some finite steps in a row, and shrinks after some overflows in all.

    Either restarts both counts. The scale stays finite, and at least 1.
    """

    def __init__(
        self,
        init_loss_scale: float,
        incr_every_n_steps: int,
        decr_every_n_nan_or_inf: int = 2,
        incr_ratio: float = 2,
        decr_ratio: float = 0.8,
    ) -> None:
        super().__init__()
        scale = _checked_scale("init_loss_scale", init_loss_scale)
        self._steps_to_grow, self._overflows_to_shrink = incr_every_n_steps, decr_every_n_nan_or_inf
        self._growth, self._shrinkage = incr_ratio, decr_ratio
        # These are global variables, so a script initializes, saves and broadcasts them.
        self._scale = tf.compat.v1.Variable(scale, trainable=False, name="loss_scale")
        self._good_steps = tf.compat.v1.Variable(0, trainable=False, name="good_steps")
        self._bad_steps = tf.compat.v1.Variable(0, trainable=False, name="bad_steps")

    def get_loss_scale(self) -> tf.Tensor:
        return tf.convert_to_tensor(self._scale)

    def update_loss_scale(self, finite_grads: tf.Tensor) -> tf.Operation | None:
        finite, scale = tf.convert_to_tensor(finite_grads), self.get_loss_scale()
        good = tf.where(finite, self._good_steps + 1, 0)
        bad = self._bad_steps + tf.where(finite, 0, 1)
        grows = finite & (tf.cast(good, tf.float64) >= self._steps_to_grow)
        shrinks = ~finite & (tf.cast(bad, tf.float64) >= self._overflows_to_shrink)
        larger, smaller = scale * self._growth, tf.maximum(scale * self._shrinkage, 1.0)
        scale = tf.where(shrinks, smaller, scale)
        scale = tf.where(grows & tf.math.is_finite(larger), larger, scale)
        good, bad = tf.where(grows | shrinks, 0, good), tf.where(grows | shrinks, 0, bad)
        # A variable of TensorFlow 1 changes under those that have yet to read it.
        with tf.control_dependencies([scale, good, bad]):
            return tf.group(
                self._scale.assign(scale),
                self._good_steps.assign(good),
                self._bad_steps.assign(bad),
            )


def _checked_scale(name: str, scale: float) -> float:
    if not 1 <= scale <= tf.float32.max:
        raise ValueError(f"{name} is {scale!r}; it must be at least 1, and fit in a float32")
    return float(scale)
