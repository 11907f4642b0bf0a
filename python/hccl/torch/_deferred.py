"""Tasks that are needed only for a call that takes long, or that nobody waits for.

To have each call watched would cost more than a small one takes.
"""

import os
import threading
from collections.abc import Callable, Iterable

# The seconds between two looks.
_DELAY = 0.02


class Deferred:
    """Runs the tasks that it finds twice in a row. They must not wait or run a user's code."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        # A task that is taken out of this does not run.
        self.tasks: dict[object, Callable[[], object]] = {}
        self._is_busy, self._is_stopping = threading.Event(), threading.Event()
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None

    def add(self, key: object, task: Callable[[], object]) -> None:
        self.tasks[key] = task
        if not self._is_busy.is_set():
            with self._starting:
                self._is_busy.set()
                if self._thread is None:
                    # A daemon, because the interpreter would wait for it before the exit handler.
                    self._thread = threading.Thread(
                        target=self._serve, name="hccl-defer", daemon=True
                    )
                    self._thread.start()

    def run_all(self) -> None:
        self._run(list(self.tasks))

    def stop(self) -> None:
        with self._starting:
            if self._thread is not None:
                self._is_stopping.set()
                self._is_busy.set()
                self._thread.join()
                self._thread = None
                self._is_stopping.clear()
                self._is_busy.clear()

    def _run(self, keys: Iterable[object]) -> None:
        for key in keys:
            if task := self.tasks.pop(key, None):
                task()

    def _serve(self) -> None:
        while not self._is_stopping.is_set():
            self._is_busy.wait()
            keys = list(self.tasks)
            self._is_stopping.wait(_DELAY)
            self._run(keys)
            self._is_busy.clear()
            if self.tasks:
                self._is_busy.set()


deferred = Deferred()
os.register_at_fork(after_in_child=deferred.reset)
