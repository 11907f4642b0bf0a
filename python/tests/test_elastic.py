"""Ranks that join a running job."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import hccl
from ranks import DEADLINE, FORK, ROOT, run_ranks, started


def test_an_invitation_admits_a_rank_after_the_queued_calls():
    root, invitations = hccl.root_info(), FORK.SimpleQueue()

    def body(index):
        if index == 2:
            world = hccl.Communicator.join(invitation=invitations.get())
        else:
            with hccl.Communicator(root, index, 2) as old:
                invitation = old.invite()
                assert (old.waiting(), old.grow(), old.newcomers) == (0, None, [])
                if index == 1:
                    invitations.put(invitation)
                while not old.waiting():
                    time.sleep(0.001)
                data = np.ones((3, 100_000))
                for row in data:
                    old.all_reduce(row, wait=False)
                world = old.grow()
                assert (data == 2).all()
        indices = np.empty(3, int)
        world.all_gather(np.array(index), indices)
        return world.newcomers, indices.tolist()

    assert run_ranks(3, body) == [([2], [0, 1, 2])] * 3


def test_bad_arguments_to_join_are_refused():
    with pytest.raises(ValueError, match="needs an invitation"):
        hccl.Communicator.join(rank=1)
    with pytest.raises(ValueError, match="damaged"):
        hccl.Communicator.join(invitation=b"")


def is_joining(launcher, known):
    children = Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split()
    names = (Path(f"/proc/{it}/task").glob("*/comm") for it in children if int(it) not in known)
    with contextlib.suppress(OSError):
        return any(name.read_text() == "hccl-join\n" for child in names for name in child)


def test_the_example_ends_as_if_no_rank_had_been_killed():
    example = [sys.executable, ROOT / "examples/python/elastic_training.py", "400"]
    launcher = [sys.executable, "-m", "hccl", "run", "-n", "3", "--restart", "1"]
    with started(*example) as undisturbed, started(*launcher, *example) as job:
        lines = []

        def rest_of(start):
            while not (found := [line for line in lines if line.startswith(start)]):
                lines.append(job.stdout.readline())
                assert lines[-1], lines
            lines.remove(found[0])
            return found[0].removeprefix(start)

        rest_of("3 ranks go on")
        processes = [int(rest_of(f"rank {rank} is process ")) for rank in range(3)]
        os.kill(processes[0], signal.SIGKILL)
        rest_of("2 ranks go on")
        # However slowly the replacement starts, the others must not finish without it.
        os.kill(processes[1], signal.SIGSTOP)
        deadline = time.monotonic() + DEADLINE
        while not is_joining(job.pid, processes):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        os.kill(processes[1], signal.SIGCONT)
        rest_of("3 ranks go on")
        assert undisturbed.stdout.read().endswith(rest_of("the weights' digest is"))
        assert job.wait() == 0
