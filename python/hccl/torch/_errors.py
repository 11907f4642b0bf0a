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
    if not isinstance(error, Error):
        return ArgumentError(f"hccl: {error}")
    message = str(error)
    if error.kind == "timeout":
        # The group's own replaces the variable.
        message = "a timeout has passed: " + message.replace("HCCL_EXEC_TIMEOUT", "the timeout")
    return BackendError(f"hccl: {message}", error.ranks)
