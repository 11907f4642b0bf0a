"""Collective communication for Linux CPUs."""

from ._native import Communicator, Config, Error, Graph, Request, __version__, root_info
from ._shareable import zeros

__all__ = [
    "Communicator",
    "Config",
    "Error",
    "Graph",
    "Request",
    "__version__",
    "root_info",
    "zeros",
]
