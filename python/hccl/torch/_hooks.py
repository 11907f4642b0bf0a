"""The functions that PyTorch's users have run when a group fails or is aborted."""

import logging
import threading
from collections.abc import Callable


class AbortHooks:
    def __init__(self) -> None:
        self.by_id: dict[int, Callable[[], object]] = {}
        self._running_on: set[int] = set()

    def run(self) -> None:
        """Every thread that meets a failure runs them, so that none exits before they are done."""
        thread = threading.get_ident()
        # A hook may use the failed group.
        if thread in self._running_on:
            return
        self._running_on.add(thread)
        try:
            for number, hook in sorted(self.by_id.items()):
                try:
                    hook()
                except Exception:
                    logging.getLogger("hccl").exception("abort hook %d has failed", number)
        finally:
            self._running_on.remove(thread)
