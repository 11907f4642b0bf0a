"""Collective communication for Linux CPUs."""

from ._native import __version__

__all__ = ["__version__"]
