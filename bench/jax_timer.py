"""Times JAX's collectives on this library and on JAX's Gloo: `python -m bench.jax_timer`.

It starts itself under `hccl run`, with and without `--jax`, and the two take turns.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable
from typing import Any

SIZES = {"4 KiB": 4 << 10, "256 KiB": 256 << 10, "16 MiB": 16 << 20}
UNTIMED, FEWEST, MOST, TRAFFIC = 5, 8, 200, 32 << 20
DEADLINE_SECONDS = 300


def median_microseconds(call: Callable[[], Any], calls: int) -> float:
    times = []
    for _ in range(UNTIMED + calls):
        start = time.perf_counter_ns()
        call().block_until_ready()
        times.append(time.perf_counter_ns() - start)
    return statistics.median(times[UNTIMED:]) / 1000


def time_rank() -> None:
    """Rank 0 prints its times. Rank r's input is all r + 1."""
    import jax
    import numpy

    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
    jax.distributed.initialize(address, ranks, rank, [0], coordinator_bind_address=address)
    lax: Any = jax.lax
    sharding: Any = jax.sharding
    from_local_data: Any = jax.make_array_from_process_local_data
    mesh, split = sharding.Mesh(jax.devices(), ("i",)), sharding.PartitionSpec("i")
    ring, total = [(it, (it + 1) % ranks) for it in range(ranks)], ranks * (ranks + 1) / 2
    # Each with the mean of its result.
    operations: dict[str, tuple[Callable[[Any], Any], float]] = {
        "psum": (lambda x: lax.psum(x, "i"), total),
        "all_gather": (lambda x: lax.all_gather(x, "i", tiled=True), total / ranks),
        "psum_scatter": (lambda x: lax.psum_scatter(x, "i", tiled=True), total),
        "all_to_all": (lambda x: lax.all_to_all(x, "i", 0, 0, tiled=True), total / ranks),
        "ppermute": (lambda x: lax.ppermute(x, "i", ring), (rank - 1) % ranks + 1),
    }

    def time_one(name: str, size: int) -> float:
        function, mean = operations[name]
        length = size // 4 // ranks * (1 if name == "all_gather" else ranks)
        own = numpy.full(length, rank + 1, "float32")
        x = from_local_data(sharding.NamedSharding(mesh, split), own)
        call = jax.jit(jax.shard_map(function, mesh=mesh, in_specs=split, out_specs=split))
        if numpy.asarray(call(x).addressable_data(0)).mean(dtype=float) != mean:
            sys.exit(f"rank {rank}: the result of {name} is wrong")
        return median_microseconds(lambda: call(x), min(max(TRAFFIC // size, FEWEST), MOST))

    times = {name: [time_one(name, size) for size in SIZES.values()] for name in operations}
    if rank == 0:
        sys.stdout.write(f"\n{json.dumps(times)}\n")


def measure(ranks: int, flags: list[str]) -> dict[str, list[float]]:
    launcher = [sys.executable, "-m", "hccl", "run", "-n", str(ranks), *flags]
    command = ["timeout", str(DEADLINE_SECONDS), *launcher, sys.executable, __file__, "--as-rank"]
    run = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{run.stderr}")
    (line,) = (it for it in run.stdout.splitlines() if it.startswith("{"))
    return dict(json.loads(line))


def compare(ranks: int, rounds: int, flags: list[str]) -> None:
    runs = [(measure(ranks, flags), measure(ranks, [*flags, "--jax"])) for _ in range(rounds)]

    def cell(name: str, column: int) -> str:
        gloo, ours = (statistics.median(run[it][name][column] for run in runs) for it in (0, 1))
        return f"{gloo:,.0f} / {ours:,.0f} = {gloo / ours:.1f}x"

    print(f"Microseconds on Gloo / on hccl, with {ranks} processes\n")
    print(f"| | {' | '.join(SIZES)} |\n|---|{'---:|' * len(SIZES)}")
    for name in runs[0][0]:
        print(f"| {name} | {' | '.join(cell(name, it) for it in range(len(SIZES)))} |")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, choices=range(2, 65), metavar="2..64")
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="1..99")
    parser.add_argument("--bind", action="store_true", help="pin each process to a core")
    parser.add_argument("--as-rank", action="store_true", help=SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        time_rank()
    else:
        compare(options.ranks, options.rounds, ["--bind"] if options.bind else [])


if __name__ == "__main__":
    main()
