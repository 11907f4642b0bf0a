"""A job for torchrun, whose last rank dies in the first attempt."""

import os

import torch
import torch.distributed as dist

dist.init_process_group("hccl")
rank, attempt = dist.get_rank(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
if attempt == 0 and rank == dist.get_world_size() - 1:
    os._exit(1)
data = torch.full((100_000,), rank + 1)
dist.all_reduce(data)
print(f"attempt {attempt}: rank {rank} has {data.unique().tolist()}\n", end="", flush=True)
dist.destroy_process_group()
