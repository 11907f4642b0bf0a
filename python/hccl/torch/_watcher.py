"""The one thread that hears when calls end, for those that nobody may be waiting for."""

import itertools
import os
import threading
from collections.abc import Callable, Iterator
from functools import partial

from .._native import Endings, Request

# Handing a call to another thread costs about this many seconds, so a collective first gets that
# long on its caller's.
LINGER = 50e-6

_Task = Callable[[], object]


class Watcher:
    """Runs tasks in the order in which their calls end. They must not wait or run a user's code."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        # Each stays here until it has run.
        self.tasks: dict[int, _Task] = {}
        self._endings, self._tokens = Endings(), itertools.count()
        self._running, self._starting = threading.RLock(), threading.Lock()
        self._thread: threading.Thread | None = None

    def watch(self, requests: Iterator[Request], task: _Task) -> None:
        """Has `task` run once all `requests` are over."""
        request = next(requests, None)
        if request is None:
            task()
            return
        token = next(self._tokens)
        self.tasks[token] = partial(self.watch, requests, task)
        self._endings.watch(request, token)
        with self._starting:
            if self._thread is None:
                # A daemon, because the interpreter would wait for it before the exit handler.
                self._thread = threading.Thread(target=self._serve, name="hccl-watch", daemon=True)
                self._thread.start()

    def catch_up(self) -> None:
        """Returns once the tasks of all calls that are over have run, here or on another thread."""
        with self._running:
            while (token := self._endings.take()) is not None:
                try:
                    self.tasks[token]()
                finally:
                    del self.tasks[token]

    def stop(self) -> None:
        """Ends the thread. All watched calls must be over."""
        with self._starting:
            thread, self._thread = self._thread, None
        if thread is not None:
            self._endings.wake()
            thread.join()

    def _serve(self) -> None:
        while self._thread is threading.current_thread():
            self._endings.wait()
            self.catch_up()


watcher = Watcher()
os.register_at_fork(after_in_child=watcher.reset)
