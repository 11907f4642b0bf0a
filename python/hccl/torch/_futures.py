"""The threads that complete futures, and so run their callbacks."""

import threading
from collections import deque
from collections.abc import Callable

_Task = Callable[[], object]


class Completer:
    """Runs tasks that each complete the future of a call of one group."""

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._queue: deque[_Task] = deque()
        self._last_number = -1
        self._server: threading.Thread | None = None
        self._threads: set[threading.Thread] = set()
        self._is_closing = False

    def serve_in_order(self, task: _Task, number: int) -> bool:
        """Has one thread run a `task` that waits for the collective with this `number`.

        It declines if a later one's came first, or if a callback asks, since that may wait for it.
        """
        with self._changed:
            if number < self._last_number or threading.current_thread() in self._threads:
                return False
            self._last_number = number
            self._queue.append(task)
            self._server = self._server or self._start(self._serve)
            self._changed.notify()
            return True

    def run_apart(self, task: _Task) -> None:
        """Gives a thread to a `task` whose call is over, since its callbacks may take any time."""
        with self._changed:
            self._start(task)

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

    def _serve(self) -> None:
        while task := self._next():
            task()
            del task

    def _next(self) -> _Task | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._is_closing)
            if self._queue:
                return self._queue.popleft()
            self._server = None
            return None
