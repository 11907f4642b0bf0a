"""Times PyTorch's collectives with Gloo and with this backend. Start it with `hccl run`.

A time is the slowest rank's median, and includes the wait for the GPU.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import hccl.torch

# Each takes the input, the output, the length of a rank's block, and the group.
Operation = Callable[[Tensor, Tensor, int, Any], object]
OPERATIONS: dict[str, Operation] = {
    "all_reduce": lambda a, b, n, group: dist.all_reduce(a, group=group),
    "all_gather": lambda a, b, n, group: dist.all_gather_into_tensor(b, a[:n], group),
    "reduce_scatter": lambda a, b, n, group: dist.reduce_scatter_tensor(b[:n], a, group=group),
    "broadcast": lambda a, b, n, group: dist.broadcast(a, 0, group),
    "all_to_all": lambda a, b, n, group: dist.all_to_all_single(b, a, group=group),
}
WARM_UP = 3
# The sizes from this on are summed up apart from the smaller ones.
LARGE = 16 << 20


def measure(
    operation: Operation, size: int, device: torch.device, group: Any
) -> tuple[float, Tensor]:
    """The microseconds, and both buffers afterwards."""
    block = max(1, size // 4 // dist.get_world_size())
    buffers = torch.zeros(2, block * dist.get_world_size(), device=device)
    finish = getattr(torch, device.type).synchronize
    data, out, times = buffers[0], buffers[1], []
    for _ in range(WARM_UP + max(5, min(25, 200_000_000 // size))):
        data.fill_(dist.get_rank() + 1)
        finish()
        dist.barrier()
        start = time.perf_counter()
        operation(data, out, block, group)
        finish()
        times.append(1e6 * (time.perf_counter() - start))
    slowest = torch.tensor(statistics.median(times[WARM_UP:]))
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item(), buffers


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument("sizes", type=int, nargs="+", help="in bytes")
    arguments = parser.parse_args()
    hccl.torch.register()
    dist.init_process_group("hccl")
    device = torch.device(arguments.device)
    if device.type == "cuda":
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    gloo = dist.new_group(backend="gloo")
    say(f"{'':16}{'bytes':>10}{'Gloo, us':>12}{'hccl, us':>12}{'speed-up':>10}")
    ratios: dict[str, list[float]] = {}
    for size in arguments.sizes:
        rows = ratios.setdefault(f"{'under' if size < LARGE else 'from'} {LARGE >> 20} MiB", [])
        for name, operation in OPERATIONS.items():
            ours, got = measure(operation, size, device, None)
            theirs, wanted = measure(operation, size, device, gloo)
            assert torch.equal(got, wanted), f"{name} of {size} bytes differs from Gloo's"
            rows.append(theirs / ours)
            say(f"{name:16}{size:10}{theirs:12.0f}{ours:12.0f}{rows[-1]:10.2f}")
    for sizes, rows in ratios.items():
        say(f"{sizes}: geometric mean {statistics.geometric_mean(rows):.2f}, worst {min(rows):.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
