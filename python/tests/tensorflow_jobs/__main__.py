"""Imports TensorFlow once, which takes seconds, and forks the ranks of each job that is asked for.

For each line `[check, folder]` it writes a line with what went wrong, or with `null`.
"""

import faulthandler
import importlib
import json
import os
import signal
import sys
import traceback
from pathlib import Path

from .harness import Rank

DEADLINE = 180


def become_rank(check, rank):
    log = os.open(rank.folder / f"rank-{rank.index}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    faulthandler.dump_traceback_later(DEADLINE, exit=True)
    os.environ.update(HCCL_RANK=str(rank.index), HCCL_RANKS=str(rank.size))
    os.environ["HCCL_JOB"] = f"{os.getppid()} {rank.folder}"
    if check.exits_normally:
        check(rank)
        sys.exit()
    try:
        check(rank)
        # Python's own exit takes a second with TensorFlow, but would also finish the sends.
        rank.meet("end")
    except BaseException:
        traceback.print_exc()
        os._exit(99)
    os._exit(0)


def run(check, folder):
    running = {}
    for index in range(len(check.statuses)):
        process = os.fork()
        if process == 0:
            become_rank(check, Rank(index, len(check.statuses), folder))
        running[process] = index
    flaw = None
    while running:
        process, status = os.wait()
        index, status = running.pop(process), os.waitstatus_to_exitcode(status)
        (folder / f"exited-{index}").touch()
        if status != check.statuses[index] and not flaw:
            flaw = f"rank {index} ended with status {status}"
            for other in running:
                os.kill(other, signal.SIGKILL)
    return flaw


for line in sys.stdin:
    name, folder = json.loads(line)
    module, function = name.split(".")
    check = getattr(importlib.import_module(f".{module}", __package__), function)
    print(json.dumps(run(check, Path(folder))), flush=True)
