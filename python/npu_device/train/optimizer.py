"""Loss scaling with a Keras optimizer."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from npu_bridge._autograph import unconverted
from npu_bridge._optimizers import is_distributed, is_keras_3
from npu_bridge._replicas import on_all_ranks
from npu_bridge._scaling import are_finite, scaled, unscaled

__all__ = ["NpuLossScaleOptimizer"]


@keras.saving.register_keras_serializable("npu_device")
class NpuLossScaleOptimizer(keras.optimizers.LossScaleOptimizer):  # type: ignore[misc]
    """Keras 2's `LossScaleOptimizer`, on Keras 3. All ranks skip a step if one overflows.

    A step either calls `get_scaled_loss` and `get_unscaled_gradients`, as in Keras 2, or calls
    `scale_loss` and leaves the unscaling to `apply`, as Keras 3's `fit` does. Without `dynamic`,
    the scale is fixed and no step is skipped.
    """

    def __new__(cls, *values: Any, **named: Any) -> Any:
        inner = values[0] if values else named.get("inner_optimizer")
        if hasattr(inner, "get_config") and not is_keras_3(inner):
            import tf_keras

            return tf_keras.mixed_precision.LossScaleOptimizer(*values, **named)
        return super().__new__(cls)

    def __init__(
        self,
        inner_optimizer: keras.optimizers.Optimizer,
        dynamic: bool = True,
        initial_scale: float | None = None,
        dynamic_growth_steps: int | None = None,
        *,
        name: str | None = None,
    ) -> None:
        if not is_keras_3(inner_optimizer):
            raise TypeError(f"inner_optimizer is {inner_optimizer!r}; pass a Keras optimizer")
        if not dynamic and (initial_scale is None or dynamic_growth_steps is not None):
            raise ValueError("without dynamic, give an initial_scale and no dynamic_growth_steps")
        scale = 2.0**15 if initial_scale is None else float(initial_scale)
        if not 0 < scale <= tf.float32.max:
            raise ValueError(f"initial_scale is {scale}; it must be above 0, and fit in a float32")
        steps = 2000 if dynamic_growth_steps is None else dynamic_growth_steps
        super().__init__(inner_optimizer, scale, steps, name)
        self.dynamic = dynamic
        self._gets_scaled_gradients = False
        # Keras makes these in `build`, so a first trace would scale the loss by a constant.
        self.step_counter = self.add_variable((), dtype="int", name="step_counter")
        start = keras.initializers.Constant(scale)
        self.dynamic_scale = self.add_variable((), start, "float32", name="dynamic_scale")

    def build(self, var_list: Sequence[Any]) -> None:
        self.inner_optimizer.build(var_list)
        keras.optimizers.Optimizer.build(self, var_list)

    @property
    def loss_scale(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.dynamic_scale)

    def scale_loss(self, loss: Any) -> Any:
        self._gets_scaled_gradients = True
        return scaled(loss, self.loss_scale)

    def get_scaled_loss(self, loss: Any) -> Any:
        self._gets_scaled_gradients = False
        if callable(loss):
            return lambda: scaled(loss(), self.loss_scale)
        return scaled(loss, self.loss_scale)

    def get_unscaled_gradients(self, grads: Iterable[Any]) -> list[Any]:
        self._gets_scaled_gradients = False
        return [unscaled(it, self.loss_scale) for it in grads]

    @unconverted
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        if not self.built:
            self.build(list(trainable_variables))
        scale = self.loss_scale
        if not self.dynamic:
            if self._gets_scaled_gradients:
                grads = [unscaled(it, scale) for it in grads]
            self.inner_optimizer.apply(grads, trainable_variables)
            return
        if not self._gets_scaled_gradients:
            grads = [scaled(it, scale) for it in grads]
        super().apply(grads, trainable_variables)
        # Keras 3 lets it reach zero or infinity, from which it would never return.
        changed = self.loss_scale
        self.dynamic_scale.assign(tf.where(are_finite([changed]), tf.maximum(changed, 1.0), scale))

    def check_finite(self, grads: Sequence[Any]) -> tf.Tensor:
        finite = are_finite(grads)
        # Gradients that have been reduced are the same on all ranks of their group.
        return finite if is_distributed(self.inner_optimizer) else on_all_ranks(finite)

    def get_config(self) -> dict[str, Any]:
        steps = self.dynamic_growth_steps if self.dynamic else None
        return {**super().get_config(), "dynamic": self.dynamic, "dynamic_growth_steps": steps}
