"""Trains with each package on Gloo and under the switch, and prints a table of the step times.

It fails unless every rank has Gloo's losses, bit for bit, and no Gloo group was left to Gloo.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

PROGRAMS = Path(__file__).with_name("programs")
RANKS, WARM_UP, DEADLINE = 2, 5, 900
ANNOUNCEMENT = "serves this program's Gloo groups"

# Loopback is the only network in there, and no process or shared memory outlives the program.
ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--uts", "--pid", "--kill-child", "--mount-proc"),
    *("sh", "-ec", 'ip link set lo up; hostname localhost; mount -t tmpfs shm /dev/shm; "$@"', "-"),
]
TORCHRUN = ["-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
VARIABLES = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps it to loopback, on Linux too.
    "TORCH_EXTENSIONS_DIR": str(Path(sys.prefix, "torch-extensions")),
    "PYTHONPATH": os.pathsep.join(filter(None, [str(PROGRAMS), os.getenv("PYTHONPATH")])),
}


@dataclass
class Package:
    title: str
    distribution: str
    starts_its_ranks: bool = False


PACKAGES = {
    "trainer": Package("Hugging Face's `Trainer`", "transformers"),
    "accelerate": Package("Accelerate", "accelerate"),
    "lightning": Package("Lightning, with DDP", "lightning", starts_its_ranks=True),
    "deepspeed": Package("DeepSpeed, with ZeRO 2", "deepspeed"),
    "torchft": Package("`torchft`", "torchft", starts_its_ranks=True),
    "ray_train": Package("Ray Train", "ray", starts_its_ranks=True),
    "ray_collective": Package("`ray.util.collective`", "ray", starts_its_ranks=True),
}


class Failure(Exception):
    pass


def run(name: str, is_switched: bool) -> list[Any]:
    """Each rank's report."""
    launcher = [] if PACKAGES[name].starts_its_ranks else TORCHRUN
    command = [*ISOLATED, sys.executable, *launcher, str(PROGRAMS / f"with_{name}.py")]
    with tempfile.TemporaryDirectory() as folder:
        own = {"REPORTS": folder, "RAY_TMPDIR": folder, "HCCL_REPLACE_GLOO": str(int(is_switched))}
        ended = subprocess.run(
            command,
            cwd=folder,
            env=os.environ | VARIABLES | own,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=DEADLINE,
        )
        reports = [json.loads(it.read_text()) for it in sorted(Path(folder).glob("rank-*.json"))]
    side = "under the switch" if is_switched else "on Gloo"
    if ended.returncode or len(reports) != RANKS:
        raise Failure(f"it failed {side}:\n{ended.stdout}")
    if (count := ended.stdout.count(ANNOUNCEMENT)) != is_switched:
        raise Failure(f"the switch was announced {count} times {side}:\n{ended.stdout}")
    for report in reports:
        # Every group of either library has threads with its name.
        serving = [it for it in ("gloo", "hccl") if it in " ".join(report["threads"])]
        if serving != ["hccl" if is_switched else "gloo"]:
            raise Failure(f"a rank has the threads {report['threads']} {side}")
        if not report["losses"][-1] < report["losses"][0]:
            raise Failure(f"it learns nothing {side}: {report['losses']}")
    return reports


def row(name: str, runs: int) -> str:
    times: tuple[list[float], list[float]] = ([], [])
    for _ in range(runs):
        sides = run(name, False), run(name, True)
        theirs, ours = ([report["losses"] for report in reports] for reports in sides)
        if ours != theirs:
            raise Failure(f"its losses are {ours}, but on Gloo {theirs}")
        for seconds, reports in zip(times, sides, strict=True):
            seconds += reports[0]["seconds"][WARM_UP:]
    gloo, hccl = (1000 * statistics.median(seconds) for seconds in times)
    package = PACKAGES[name]
    cells = [package.title, version(package.distribution), f"{gloo:.1f}", f"{hccl:.1f}"]
    return f"| {' | '.join(cells)} | {gloo / hccl:.2f}x |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="cargo xtask packages", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PACKAGE", help=", ".join(PACKAGES))
    parser.add_argument("--runs", type=int, default=1, help="of each side, in turns")
    arguments = parser.parse_args()
    if arguments.runs < 1 or not set(arguments.names) <= set(PACKAGES):
        parser.error(f"give at least one run, and packages from {', '.join(PACKAGES)}")

    print(f"PyTorch {version('torch')}, {RANKS} ranks\n")
    print("| Package | Version | Gloo, ms a step | Ours | Gain |\n|---|---|--:|--:|--:|")
    has_failed = False
    for name in arguments.names or PACKAGES:
        try:
            print(row(name, arguments.runs), flush=True)
        except (Failure, subprocess.TimeoutExpired) as failure:
            print(f"{name}: {failure}", file=sys.stderr, flush=True)
            has_failed = True
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
