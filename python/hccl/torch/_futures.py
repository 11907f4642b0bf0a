"""The threads that complete futures, and so run their callbacks."""

import threading
import time
from collections import deque
from collections.abc import Callable

_Task = Callable[[], object]

# The seconds for which one future's callbacks may hold up another's, which they may be waiting for.
_LONGEST_DELAY = 0.005


class Completer:
    """Runs tasks that each complete the future of a call of one group."""

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._queue: deque[_Task] = deque()
        self._last_number = -1
        # How many tasks are in that queue, or are running from it.
        self.backlog = 0
        self._server: threading.Thread | None = None
        self._threads: set[threading.Thread] = set()
        self._is_closing = False
        # The tasks whose calls are over, how many threads run them, and whether one stands by.
        self._ready: deque[_Task] = deque()
        self._runners, self._has_standby = 0, False

    def serve_in_order(self, task: _Task, number: int) -> bool:
        """Has one thread run a `task` that waits for the collective with this `number`.

        It declines if a later one's came first, or if a callback asks, since that may wait for it.
        """
        with self._changed:
            if number < self._last_number or threading.current_thread() in self._threads:
                return False
            self._last_number = number
            self._queue.append(task)
            self.backlog += 1
            self._server = self._server or self._start(self._serve)
            self._changed.notify()
            return True

    def run_soon(self, task: _Task) -> None:
        """Runs a `task` whose call is over. Further threads start only if callbacks block."""
        with self._changed:
            self._ready.append(task)
            if not self._runners:
                self._start(self._run_ready)
                self._runners = 1
            elif not self._has_standby:
                self._start(self._stand_by)
                self._has_standby = True

    def join(self) -> None:
        """Waits for all tasks. Their calls must be over."""
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        while others := [
            it for it in self._threads - {threading.current_thread()} if it.is_alive()
        ]:
            others[0].join()

    def _start(self, task: _Task) -> threading.Thread:
        # A daemon, because the interpreter would wait for it before the exit handler ends its call.
        thread = threading.Thread(target=task, name="hccl-futures", daemon=True)
        thread.start()
        self._threads = {thread, *(it for it in self._threads if it.is_alive())}
        return thread

    def _run_ready(self) -> None:
        while True:
            with self._changed:
                if not self._ready:
                    self._runners -= 1
                    return
                task = self._ready.popleft()
            task()

    def _stand_by(self) -> None:
        oldest = None
        while True:
            with self._changed:
                if not self._ready:
                    self._has_standby = False
                    return
                if self._ready[0] is oldest:
                    self._start(self._run_ready)
                    self._runners += 1
                oldest = self._ready[0]
            time.sleep(_LONGEST_DELAY)

    def _serve(self) -> None:
        while task := self._next():
            task()
            del task
            with self._changed:
                self.backlog -= 1

    def _next(self) -> _Task | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._is_closing)
            if self._queue:
                return self._queue.popleft()
            self._server = None
            return None
