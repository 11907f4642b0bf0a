"""The package's exceptions, as PyTorch's."""

from collections.abc import Iterable

from torch.distributed import DistBackendError

from .._native import Error

CAUGHT = (Error, ValueError, TypeError, OverflowError, MemoryError)


class BackendError(DistBackendError):
    """Any error of this backend. `ranks` lists those at fault, by their numbers in the group."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class ArgumentError(BackendError, ValueError):
    """A call was refused, and the group stays usable."""


class AllocationError(BackendError, MemoryError):
    """This rank could not get memory."""


class StallError(BackendError):
    """The group's timeout has passed."""


def translate(error: Exception) -> BackendError:
    """`error` is one of `CAUGHT`."""
    if isinstance(error, MemoryError):
        return AllocationError(f"hccl: {str(error) or 'out of memory'}")
    if not isinstance(error, Error):
        return ArgumentError(f"hccl: {error}")
    if error.kind == "timeout":
        return StallError(f"hccl: a timeout has passed: {error}", error.ranks)
    return BackendError(f"hccl: {error}", error.ranks)
