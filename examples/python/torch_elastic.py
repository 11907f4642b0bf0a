"""Trains with DDP while ranks are killed and replaced. No survivor restarts, and no file is read.

Start it with `hccl run -n 4 --restart 3 python torch_elastic.py`, and `kill -9` the processes that
it lists. An argument gives the number of steps.
"""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import hccl.torch

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 3000
BATCH, INPUTS = 240, 16

# The ranks share the cores.
torch.set_num_threads(1)
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(INPUTS, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = torch.optim.SGD(net.parameters(), lr=0.02, momentum=0.9)


def say(line: str) -> None:
    """In one piece, since the ranks share their output."""
    os.write(1, f"{line}\n".encode())


def batch(step: int) -> torch.Tensor:
    return torch.randn(BATCH, INPUTS, generator=torch.Generator().manual_seed(step))


def loss(model: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    """The share of `inputs` in the mean squared error of their batch."""
    return nn.functional.mse_loss(model(inputs), inputs[:, :1].sin(), reduction="sum") / BATCH


def train(model: nn.Module, step: int) -> None:
    """The batch is the same, however many ranks share it."""
    ranks = dist.get_world_size()
    optimizer.zero_grad()
    # DDP divides by the number of ranks.
    torch.autograd.backward(loss(model, batch(step).tensor_split(ranks)[dist.get_rank()]) * ranks)
    optimizer.step()
    time.sleep(0.005)


def catch_up(step: int) -> int:
    """Newcomers are at step 0, and some ranks may have finished the step in which others failed."""
    steps = torch.empty(dist.get_world_size(), dtype=torch.int64)
    dist.all_gather(list(steps.unsqueeze(1)), torch.tensor([step]))
    state = [net.state_dict(), optimizer.state_dict()]
    dist.broadcast_object_list(state, int(steps.argmax()))
    net.load_state_dict(state[0])
    optimizer.load_state_dict(state[1])
    return int(steps.max())


job, step, last_step_at = hccl.torch.ElasticJob(), 0, time.monotonic()
say(f"rank {dist.get_rank()} is process {os.getpid()}")
while step < STEPS:
    try:
        first = step = catch_up(step)
        model = DistributedDataParallel(net)
        while step < STEPS and not job.grow():
            train(model, step)
            pause, last_step_at = time.monotonic() - last_step_at, time.monotonic()
            if step == first and dist.get_rank() == 0:
                say(f"{dist.get_world_size()} ranks go on from step {step}, after {pause:.3f} s")
            step += 1
    except dist.DistBackendError:
        if not job.shrink():
            raise
if dist.get_rank() == 0:
    say(f"the loss is {loss(net, batch(STEPS)).item():.6f}")
dist.destroy_process_group()
