"""Collective communication for Linux CPUs."""

from ._native import (
    NO_RANK,
    ArrayRequest,
    Communicator,
    Config,
    Error,
    Graph,
    Request,
    __version__,
    root_info,
)
from ._pickled import Pickled
from ._shareable import zeros

__all__ = [
    "NO_RANK",
    "ArrayRequest",
    "Communicator",
    "Config",
    "Error",
    "Graph",
    "Pickled",
    "Request",
    "__version__",
    "root_info",
    "zeros",
]
