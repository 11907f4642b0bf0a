"""Blocking `torch.distributed` calls on ordinary tensors, on this library and on Gloo."""

from itertools import product

import torch
import torch.distributed as dist

from .turns import RANK, RANKS, Trial, Turns, new_group, run


def prepare(operation: str, size: int, group: dist.ProcessGroup | None) -> Trial:
    block = max(1, size // 4 // RANKS)
    data, out = torch.zeros(block * RANKS), torch.zeros(block * RANKS)
    senders = torch.arange(1.0, RANKS + 1)
    total, by_sender = senders.sum(), senders.repeat_interleave(block)
    calls = {
        "AllReduce": (lambda: dist.all_reduce(data, group=group), data, total),
        "AllGather": (lambda: dist.all_gather_single(out, data[:block], group), out, by_sender),
        "ReduceScatter": (
            lambda: dist.reduce_scatter_single(out[:block], data, group=group),
            out[:block],
            total,
        ),
        "Broadcast": (lambda: dist.broadcast(data, 0, group), data, senders[0]),
        "AlltoAll": (lambda: dist.all_to_all_single(out, data, group=group), out, by_sender),
    }
    call, result, expected = calls[operation]
    return Trial(call, lambda: data.fill_(RANK + 1), lambda: bool(result.eq(expected).all()))


def main(turns: Turns, operations: list[str], sizes: list[int]) -> None:
    groups = {"hccl-rs": None, "Gloo": new_group("gloo")}
    for operation, size in product(operations, sizes):
        trials = {name: prepare(operation, size, group) for name, group in groups.items()}
        turns.time_calls(trials, operation, size)


if __name__ == "__main__":
    run(main)
