"""Running test code as the ranks of a job.

Ranks are forked, so that they need not import anything again.
"""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEADLINE = 180
# For a test that is marked `compiles`, which gets only the time that others leave.
LONG_DEADLINE = 1800

FORK = multiprocessing.get_context("fork")


def run_ranks(size, body, may_die=()):
    """Returns `body(rank)` for each rank, or None for one that died as it may."""

    def child(rank, pipe):
        if is_outermost:
            os.setpgid(0, 0)
            faulthandler.dump_traceback_later(DEADLINE - 1, exit=True, file=sys.__stderr__)
        # Or this rank's own children would hide its death.
        os.register_at_fork(after_in_child=pipe.close)
        try:
            outcome = (None, body(rank))
        except BaseException:
            outcome = (traceback.format_exc(), None)
        pipe.send_bytes(pickle.dumps(outcome))

    is_outermost = multiprocessing.parent_process() is None
    waiting, processes, results = {}, [], [None] * size
    deadline = time.monotonic() + DEADLINE
    try:
        for rank in range(size):
            ours, theirs = FORK.Pipe()
            processes.append(FORK.Process(target=child, args=(rank, theirs)))
            processes[-1].start()
            theirs.close()
            waiting[ours] = rank
        failures = []
        while waiting and (ready := wait(waiting, deadline - time.monotonic())):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    failure, results[rank] = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    failure = None if rank in may_die else "died"
                if failure:
                    failures.append(f"rank {rank}: {failure}")
                    deadline = min(deadline, time.monotonic() + 2)
        assert not failures, "\n".join(failures)
        assert not waiting, f"ranks {sorted(waiting.values())} are stuck"
        return results
    finally:
        for process in processes:
            _end_group(process.pid)
            process.kill()
            process.join()


@contextlib.contextmanager
def started(*command, **options):
    """A program whose output is captured, and which ends with this block, with all its children."""
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    # Not a new session, which Linux may schedule without regard to this process's priority.
    with subprocess.Popen(command, process_group=0, **output, **options) as process:
        try:
            yield process
        finally:
            # A launcher gets the chance to end ranks that have sessions of their own.
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            _end_group(process.pid)


def output_of(*command, deadline=DEADLINE, **options):
    """The program must succeed."""
    with started(*command, **options) as process:
        output, _ = process.communicate(timeout=deadline)
    assert process.returncode == 0, output
    return output


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt_soon():
    """Has this process get a Ctrl-C shortly."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)


def _end_group(leader):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
