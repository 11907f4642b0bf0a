"""Loss scaling with any `tf.compat.v1.train.Optimizer`."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from ..._replicas import on_all_ranks
from ..._scaling import are_finite, scaled, unscaled
from ._wrapper import Wrapper
from .npu_loss_scale_manager import LossScaleManager

__all__ = ["NPULossScaleOptimizer"]


class NPULossScaleOptimizer(Wrapper):
    """Scales the loss, unscales its gradients, and skips a step in which one is not finite.

    With `is_distributed`, all ranks skip if one does. It averages nothing.
    """

    def __init__(
        self,
        opt: tf.compat.v1.train.Optimizer,
        loss_scale_manager: LossScaleManager,
        is_distributed: bool = False,
    ) -> None:
        if not isinstance(opt, tf.compat.v1.train.Optimizer):
            raise TypeError(
                f"opt is {opt!r}, and no tf.compat.v1.train.Optimizer; for one of Keras, use "
                "npu_device.train.optimizer.NpuLossScaleOptimizer"
            )
        if not isinstance(loss_scale_manager, LossScaleManager):
            raise TypeError(
                f"loss_scale_manager is {loss_scale_manager!r}; pass a LossScaleManager, such as "
                "FixedLossScaleManager(1024)"
            )
        super().__init__(opt, f"LossScale{type(opt).__name__}")
        self._manager, self._is_distributed = loss_scale_manager, is_distributed
        self._track_trackable(loss_scale_manager, "loss_scale_manager")

    def compute_gradients(
        self, loss: Any, *values: Any, **named: Any
    ) -> list[tuple[Any, tf.Variable]]:
        scale = self._manager.get_loss_scale()
        larger = (lambda: scaled(loss(), scale)) if callable(loss) else scaled(loss, scale)
        pairs = super().compute_gradients(larger, *values, **named)
        return [(unscaled(gradient, scale), variable) for gradient, variable in pairs]

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, tf.Variable]],
        global_step: tf.Variable | None = None,
        name: str | None = None,
    ) -> tf.Operation:
        """A skipped step changes no slot, nor `global_step`."""
        pairs = list(grads_and_vars)

        def step() -> tf.Operation:
            return tf.group(self._optimizer.apply_gradients(pairs, global_step))

        if not self._manager.enable_overflow_check:
            return tf.group(step(), name=name)
        with tf.name_scope(self.get_name()):
            finite = are_finite(gradient for gradient, _ in pairs)
            if self._is_distributed:
                finite = on_all_ranks(finite)
            updates = [tf.cond(finite, step, tf.no_op), self._manager.update_loss_scale(finite)]
        return tf.group(updates, name=name)

    def variables(self) -> Any:
        return [*super().variables(), *self._manager.variables]
