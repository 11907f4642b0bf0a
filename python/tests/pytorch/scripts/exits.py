"""Runs jobs that never destroy their groups, and prints how many of their ranks ended cleanly.

Its ranks are forked, but end as any script does.
"""

import gc
import importlib
import os
import signal
import sys

import torch
import torch.distributed as dist

import hccl.torch  # noqa: F401

# Triton is not needed, and reports the objects that are frozen below as leaks.
sys.modules["triton"] = None
importlib.import_module("torch._dynamo")  # Or every rank that trains would.


def idle(rank):
    dist.all_reduce(torch.ones(1), group=dist.new_group())


def with_futures_pending(rank):
    for _ in range(5):
        work = dist.all_reduce(torch.ones(200_000), async_op=True)
        work.get_future().then(lambda future: future.value()[0].sum())


def with_calls_that_never_match(rank):
    dist.irecv(torch.ones(1), 1 - rank).get_future()
    if rank == 0:
        dist.barrier(async_op=True).get_future()


def after_training(rank):
    global model
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(300, 300))
    model(torch.ones(300)).sum().backward()


def aborted(rank):
    if rank == 0:
        with_calls_that_never_match(rank)
        dist.distributed_c10d._abort_process_group()


SCRIPTS = [idle, with_futures_pending, with_calls_that_never_match, after_training, aborted]

folder, jobs, clean = sys.argv[1], int(sys.argv[2]), 0
# Collecting PyTorch's own objects would take most of each exit's time.
gc.freeze()
for job in range(jobs):
    children = []
    for rank in range(2):
        children.append(os.fork())
        if children[-1] == 0:
            signal.alarm(60)
            dist.init_process_group("hccl", f"file://{folder}/{job}", rank=rank, world_size=2)
            SCRIPTS[job % len(SCRIPTS)](rank)
            sys.exit()
    clean += sum(os.waitpid(child, 0)[1] == 0 for child in children)
print(clean, "clean")
