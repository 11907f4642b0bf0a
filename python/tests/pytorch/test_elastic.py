"""`hccl.torch.ElasticJob`, and the example that uses it."""

import os
import re
import runpy
import signal
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch._dynamo  # DDP needs it, and each forked rank would take seconds to import it.
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from hccl.torch import BackendError, ElasticJob
from ranks import FORK, ROOT, die, run_ranks

from .groups import free_port, needs_torch


def launch(rank, size, port):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))


@needs_torch(2, 16)
def test_the_example_ends_as_if_no_rank_had_been_killed(capfd):
    """Process 3 is rank 0's replacement, and 4 is a job of its own."""
    ports, shrunk, grow = [free_port(), free_port()], FORK.Event(), ElasticJob.grow

    def body(index):
        steps = []

        def after_step(*_):
            steps.append(dist.get_world_size())
            if index == 0 and len(steps) == 4:
                die()

        def grow_when_due(job):
            # However slowly the replacement starts, the others must not finish without it.
            if steps[-2:] == [2, 2]:
                shrunk.set()
                while dist.get_world_size() == 2 and not job._world.waiting():
                    time.sleep(0.001)
            return grow(job)

        register_optimizer_step_post_hook(after_step)
        ElasticJob.grow = grow_when_due
        if index == 3:
            shrunk.wait()
        launch(*((index % 3, 3, ports[0]) if index < 4 else (0, 1, ports[1])))
        sys.argv[1:] = ["12"]
        scope = runpy.run_path(str(ROOT / "examples/python/torch_elastic.py"))
        return steps, [parameter.tolist() for parameter in scope["net"].parameters()]

    killed, first, second, replacement, undisturbed = run_ranks(5, body, may_die=[0])
    assert killed is None
    assert first[1] == second[1] == replacement[1]
    torch.testing.assert_close(first[1], undisturbed[1], rtol=0, atol=1e-5)
    assert replacement[0] == [3] * len(replacement[0])
    assert len(replacement[0]) <= 7
    assert re.findall(r"([23]) ranks go on", capfd.readouterr().out) == ["3", "2", "3"]


def test_a_frozen_rank_is_lost_and_a_mismatch_loses_nobody():
    port, frozen, grown = free_port(), FORK.SimpleQueue(), FORK.Barrier(3)

    def body(rank):
        launch(rank, 3, port)
        job, hook = ElasticJob(), sys.excepthook
        with pytest.raises(ValueError, match="destroy this one first"):
            ElasticJob()
        assert not job.grow()
        # A shrink would fail that call on a rank that is still in it.
        grown.wait()
        with pytest.raises(BackendError):
            dist.all_reduce(torch.ones(1 + rank))
        assert job.shrink() == []
        hasty = dist.new_group(timeout=timedelta(seconds=1))
        dist.gather(torch.ones(1), [torch.ones(1)] * 3 if rank == 1 else None, 1)
        if rank == 1:
            frozen.put(os.getpid())
            os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(BackendError, match="rank 1"):
            dist.barrier(hasty)
        assert job.shrink() == [1]
        dist.all_reduce(data := torch.tensor([rank]))
        assert (data, dist.get_rank(), sys.excepthook) == (2, rank // 2, hook)
        dist.destroy_process_group()
        if rank == 0:
            os.kill(frozen.get(), signal.SIGKILL)

    run_ranks(3, body, may_die=[1])
