"""Helpers for training."""

from . import optimizer

__all__ = ["optimizer"]
