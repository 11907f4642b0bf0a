"""Ctrl-C, while PyTorch waits for a collective's future in C++, as at the end of DDP's `backward`.

Python runs a signal's handler only on the main thread, and not before that wait ends. So another
thread hears of the signal and aborts the groups with unfinished futures, which ends the wait.
"""

import os
import signal
import sys
import threading
import time
from types import FrameType

from .._native import Communicator

# PyTorch's functions that wait so.
_DEAF = {"_engine_run_backward", "finalize_backward", "wait_all"}
# The seconds that the main thread gets to handle the signal by itself.
_GRACE = 0.2

# The communicator of each collective's future, by its id, until its callbacks have run.
unfinished: dict[int, Communicator] = {}
# Those of them that Ctrl-C has ended.
interrupted: set[int] = set()
_pipe: int | None = None


def listen() -> None:
    """Has Python tell of signals, unless it is telling an event loop."""
    global _pipe
    if _pipe is not None or threading.current_thread() is not threading.main_thread():
        return
    signals, _pipe = os.pipe()
    os.set_blocking(_pipe, False)
    if (other := signal.set_wakeup_fd(_pipe, warn_on_full_buffer=False)) != -1:
        signal.set_wakeup_fd(other)
    else:
        threading.Thread(target=_serve, args=[signals], name="hccl-signals", daemon=True).start()


def forget(future: object) -> None:
    unfinished.pop(id(future), None)
    interrupted.discard(id(future))


def _serve(signals: int) -> None:
    while numbers := os.read(signals, 64):
        # Any other handler may mean for the program to go on.
        if signal.default_int_handler in map(signal.getsignal, numbers) and _is_main_thread_deaf():
            worlds = unfinished.copy()
            interrupted.update(worlds)
            for world in worlds.values():
                world.abort()


def _is_main_thread_deaf() -> bool:
    frame = _main_frame()
    if frame is None or frame.f_code.co_name not in _DEAF:
        return False
    time.sleep(_GRACE)
    return _main_frame() is frame


def _main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def _reset() -> None:
    """A forked child's signals are not its parent's."""
    global _pipe
    unfinished.clear()
    interrupted.clear()
    if _pipe is not None and (other := signal.set_wakeup_fd(-1)) != _pipe:
        signal.set_wakeup_fd(other)
    _pipe = None


os.register_at_fork(after_in_child=_reset)
