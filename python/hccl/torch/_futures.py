"""The threads that complete futures, and so run their callbacks."""

import threading
from collections import deque
from collections.abc import Callable

_Task = Callable[[], object]


class Completer:
    """Runs tasks that each wait for a call of one group, and then complete its future.

    Collectives end in the order of their numbers, so one thread serves them. Any other task gets a
    thread of its own, and so does one that a callback asks for, since that may wait for it.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._queue: deque[_Task] = deque()
        self._last_number = -1
        self._server: threading.Thread | None = None
        self._threads: set[threading.Thread] = set()
        self._is_closing = False

    def run(self, task: _Task, number: int | None) -> None:
        """`number` is that of the task's collective, or None for a send or a receive."""
        with self._changed:
            is_nested = threading.current_thread() in self._threads
            if number is None or number < self._last_number or is_nested:
                self._start(task)
                return
            self._last_number = number
            self._queue.append(task)
            self._server = self._server or self._start(self._serve)
            self._changed.notify()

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
