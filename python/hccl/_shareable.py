"""Arrays that peers read in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ._native import ShareableBytes

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray


def zeros(shape: int | Sequence[int], dtype: DTypeLike = float) -> NDArray[Any]:
    """As `numpy.zeros`, in memory that other ranks of this server read without a copy."""
    import numpy  # Not at the top, since every rank of the `hccl` program imports this module.

    if numpy.dtype(dtype).hasobject:
        raise TypeError("Python objects cannot be shared; give a numeric dtype")
    layout = numpy.broadcast_to(numpy.zeros((), dtype), shape)
    return numpy.ndarray(layout.shape, layout.dtype, memoryview(ShareableBytes(layout.nbytes)))
