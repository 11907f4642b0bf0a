"""Whole steps of the example's GPT, on this library, on Gloo and on a backend that does nothing."""

import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed import _functional_collectives as functional_collectives
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch_gpt import GPT, VOCABULARY

from . import nothing  # noqa: F401
from .decoding import decoder
from .turns import RANK, Trial, Turns, new_group, run

# It returns a value that depends on all the sums so far.
Step = Callable[[], Tensor]
DECODED_TOKENS = 16


def trainer(model: nn.Module, tokens: int) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    text = (torch.arange(tokens + 1) + tokens * RANK).unsqueeze(0) % VOCABULARY

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = cross_entropy(model(text[:, :-1])[0], text[0, 1:])
        torch.autograd.backward(loss)
        optimizer.step()
        return loss.detach()

    return step


def ddp(model: GPT, group: ProcessGroup) -> Step:
    return trainer(DistributedDataParallel(model, process_group=group), len(model.positions))


def fsdp2(model: GPT, group: ProcessGroup) -> Step:
    mesh = DeviceMesh.from_group(group, "cpu")
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return trainer(model, len(model.positions))


def decoding(model: GPT, group: ProcessGroup) -> Step:
    def add_up(part: Tensor) -> Tensor:
        dist.all_reduce(part, group=group)
        return part

    return decoder(model, min(DECODED_TOKENS, len(model.positions)), add_up)


def functional_decoding(model: GPT, group: ProcessGroup) -> Step:
    """With the calls that DTensor and `torch.compile` make."""

    def add_up(part: Tensor) -> Tensor:
        total: Tensor = functional_collectives.all_reduce(part, "sum", group).wait()
        return total

    return decoder(model, min(DECODED_TOKENS, len(model.positions)), add_up)


WORKLOADS = {
    "DDP": ddp,
    "FSDP2": fsdp2,
    "Decoding": decoding,
    "FunctionalDecoding": functional_decoding,
}


def main(turns: Turns, operations: list[str], sizes: list[int], layers: int, width: int) -> None:
    """The one size is a number of tokens."""
    # The backend that does nothing leaves any bits in its outputs, and these would be slow.
    torch.set_flush_denormal(True)
    backends = {"hccl-rs": "hccl", "Gloo": "gloo", "nothing": "nothing"}
    groups, (tokens,) = {name: new_group(it) for name, it in backends.items()}, sizes
    for operation in operations:
        steps = {}
        for name, group in groups.items():
            torch.manual_seed(0)
            steps[name] = WORKLOADS[operation](GPT(layers, width, tokens), group)
        for _ in range(3):
            ours, theirs, _ = (step() for step in steps.values())
            if not torch.allclose(ours, theirs, rtol=1e-3, atol=1e-4):
                sys.exit(f"rank {RANK}: {operation} gives {ours}, but on Gloo {theirs}")
        turns.time_steps({name: Trial(step) for name, step in steps.items()}, operation, tokens)


if __name__ == "__main__":
    run(main)
