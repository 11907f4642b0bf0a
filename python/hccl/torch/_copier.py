"""Filling outputs from their stand-ins as soon as a call is over, whether or not it is waited for.

Any later, that could undo what the user or another call has stored there since.
"""

import contextlib
import threading
from collections import Counter

from .._native import Error
from ._call import Call, storage_of
from ._watcher import LINGER, watcher


class Copier:
    """Serves the asynchronous calls of one group."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # The storages with outputs that are not filled yet.
        self.unfilled: Counter[int] = Counter()
        self._last_collective: Call | None = None
        self._with_sequels: set[Call] = set()

    def follow(self, call: Call, is_collective: bool) -> None:
        """Takes note of a new call that has copies."""
        with contextlib.suppress(Exception):  # As in `_fill`.
            if is_collective and not self.unfilled and call.is_over_within(LINGER):
                return call.copy_back()
        storages = Counter(storage_of(tensor) for tensor, _ in call.copies)
        with self._lock:
            self.unfilled.update(storages)
        if is_collective:
            self._last_collective = call
        if call.sequels:
            self._with_sequels.add(call)
        watcher.watch(call.all_requests(), lambda: self._fill(call, storages))

    def finish_collectives(self) -> None:
        """Waits until their outputs are filled, so that the next collective finds them so."""
        _finish(self._last_collective)
        for call in list(self._with_sequels):
            _finish(call)
        watcher.catch_up()

    def finish_sequels(self) -> None:
        """Waits for the collectives whose later requests the communicator may not have yet.

        This is for closing, which waits for no peer once the user has broken off a wait.
        """
        for call in list(self._with_sequels):
            if not call.world._was_interrupted():
                _finish(call)

    def _fill(self, call: Call, storages: Counter[int]) -> None:
        # The copies then remain, so its own work meets the same failure and reports it.
        with contextlib.suppress(Exception):
            call.is_over_within(None)
            call.copy_back()
        with self._lock:
            self.unfilled.subtract(storages)
            for storage in storages:
                if not self.unfilled[storage]:
                    del self.unfilled[storage]
            # They would keep their tensors alive.
            if self._last_collective is call:
                self._last_collective = None
            self._with_sequels.discard(call)


def _finish(call: Call | None) -> None:
    if call is not None:
        with contextlib.suppress(Error):  # Its own work reports that, as does the next call.
            call.is_over_within(None)
