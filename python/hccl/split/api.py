"""Cutting a group's gradients, in order, into segments for AllReduces with `fusion=1`.

There are at most 8 segments. If both strategies are set, the sizes win. With neither, there are two
segments, of 96.54% and 3.46% of the bytes.
"""

from collections.abc import Iterable

from .. import _native
from ..manage.api import WORLD

__all__ = ["set_split_strategy_by_idx", "set_split_strategy_by_size"]


def set_split_strategy_by_idx(idxList: Iterable[int], group: str = WORLD) -> None:
    """Ends a segment at each of these gradients, which count from 0 and must ascend."""
    _native.tf_split_by_index(group, list(idxList))


def set_split_strategy_by_size(dataSizeList: Iterable[float], group: str = WORLD) -> None:
    """Gives each segment this percentage of the gradients' bytes. They must sum to 100."""
    _native.tf_split_by_size(group, list(dataSizeList))
