"""The collective operators."""

from . import _gradients, hccl_ops  # noqa: F401 (importing the gradients registers them)

__all__ = ["hccl_ops"]
