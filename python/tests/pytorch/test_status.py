"""How `hccl status` shows process groups."""

import json
import os
import time

import pytest
import torch.distributed as dist

import hccl.torch
from ranks import FORK, output_of

from .groups import TORCH_VERSION, needs_torch, run_group


@pytest.mark.parametrize(
    "default", ["gloo", "hccl", pytest.param("shrunk", marks=needs_torch(2, 14))]
)
def test_a_group_has_its_name_and_its_global_numbers(default):
    seen, waiter = FORK.Event(), FORK.SimpleQueue()

    def body(rank):
        if default == "shrunk":
            if rank == 0:
                return None
            while not hccl.torch.lost_ranks():
                time.sleep(0.001)
            dist.shrink_group([0])
        group = dist.new_group([1, 2], backend="hccl", group_desc="experts")
        if dist.get_rank() == 0:
            process, found = waiter.get(), []
            while not found:
                lines = output_of("hccl", "status", "--json").splitlines()
                ranks = [json.loads(line) for line in lines if line.startswith("{")]
                found = [it for it in ranks if it["process"] == process and it["waits"]]
            seen.set()
            (wait,) = found[0]["waits"]
            assert (found[0]["global_rank"], wait["group_rank"], wait["group_peer"]) == (2, 1, 0)
            return wait["group"]
        if dist.get_rank() == 1:
            seen.wait()
        else:
            waiter.put(os.getpid())
        dist.barrier(group)
        return group.group_name

    *_, shown, name, _ = run_group(
        3 + (default == "shrunk"), body, default.replace("shrunk", "hccl")
    )
    assert shown == f"process group {name}" + " (experts)" * (TORCH_VERSION >= (2, 16))
