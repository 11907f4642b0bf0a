"""Activations."""

from npu_bridge.estimator.npu_unary_ops.npu_unary_ops import gelu

__all__ = ["gelu"]
