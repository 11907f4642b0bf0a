"""The package's exceptions, as PyTorch's."""

from collections.abc import Iterable

from torch.distributed import DistBackendError

from .._native import Error

CAUGHT = (Error, ValueError, TypeError, OverflowError)


class BackendError(DistBackendError):
    """A group has failed. `ranks` lists those at fault, by their numbers in it."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class ArgumentError(BackendError, ValueError):
    """A call was refused, and the group stays usable."""


def translate(error: Exception) -> BackendError:
    """`error` is one of `CAUGHT`."""
    if isinstance(error, Error):
        cause = "the group's timeout has passed: " if error.kind == "timeout" else ""
        return BackendError(f"hccl: {cause}{error}", error.ranks)
    return ArgumentError(f"hccl: {error}")
