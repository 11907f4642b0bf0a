"""DeepSpeed's shared-memory AllReduce, beside this library's two ways to sum a tensor."""

import os
from importlib import import_module
from itertools import product
from pathlib import Path

import torch
import torch.distributed as dist

import hccl

from .turns import RANK, RANKS, Trial, Turns, run

TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def start_deepspeed(turns: Turns) -> None:
    # The address and the port only name a file, which it would leave behind.
    job = os.environ["HCCL_JOB"]
    os.environ.update(LOCAL_SIZE=str(RANKS), MASTER_ADDR="bench", MASTER_PORT=job)
    file = Path(f"/dev/shm/deepspeed_allreduce_buffer_{os.getuid()}_bench_{job}_{RANK}")
    try:
        import_module("deepspeed_shm_comm").initialize(RANKS, RANK)
        turns.meet()
    finally:
        file.unlink(missing_ok=True)


def prepare(name: str, dtype: torch.dtype, size: int, world: hccl.Communicator) -> Trial:
    data = torch.zeros(max(1, size // dtype.itemsize), dtype=dtype)
    theirs = torch.ops.deepspeed.inference_all_reduce_.default
    calls = {
        "dist.all_reduce": lambda: dist.all_reduce(data),
        "Communicator.all_reduce": lambda: world.all_reduce(data),
        "DeepSpeed": lambda: theirs(data),
    }
    total = torch.tensor([rank % 4 + 1 for rank in range(RANKS)]).sum()
    return Trial(calls[name], lambda: data.fill_(RANK % 4 + 1), lambda: bool(data.eq(total).all()))


def main(turns: Turns, operations: list[str], sizes: list[int], has_bf16: bool) -> None:
    """The `operations` are types. Unless DeepSpeed `has_bf16`, it sums as many bytes of f32."""
    with hccl.Communicator.from_env() as world:
        start_deepspeed(turns)
        for operation, size in product(operations, sizes):
            types = dict.fromkeys(["dist.all_reduce", "Communicator.all_reduce"], TYPES[operation])
            types["DeepSpeed"] = TYPES[operation if has_bf16 else "f32"]
            trials = {name: prepare(name, dtype, size, world) for name, dtype in types.items()}
            turns.time_calls(trials, operation, size)


if __name__ == "__main__":
    run(main)
