"""Letting contenders take turns, and comparing their times."""

import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from .contenders import Contender, Words

# The file is sparse, so this only has to be enough.
SHARED_BYTES = 1 << 40
DEADLINE_SECONDS = 300
TIMED_OUT = (124, 137)

# Two runs are alike if their ranks' times to meet are within this factor.
ALIKE = 1.4


class Sample(NamedTuple):
    """Microseconds for a call, and for the ranks to meet."""

    call: float
    meeting: float


@dataclass(frozen=True)
class Times:
    """Every round's sample, by contender, operation and size."""

    operations: Sequence[str]
    sizes: Sequence[int]
    samples: dict[tuple[str, str, int], list[Sample]]

    def median(self, name: str, operation: str, size: int) -> float:
        return statistics.median(sample.call for sample in self.samples[name, operation, size])

    def speed_up(self, name: str, rivals: Sequence[str], operation: str, size: int) -> float:
        """Against the rival for which it is least."""
        ours = self.samples[name, operation, size]
        return min(ratio(self.samples[rival, operation, size], ours) for rival in rivals)


def ratio(above: Sequence[Sample], below: Sequence[Sample]) -> float:
    """A host moves a virtual machine's cores, so only runs that were placed alike are compared."""
    pairs = list(product(above, below))
    alike = [(a, b) for a, b in pairs if 1 / ALIKE < a.meeting / b.meeting < ALIKE]
    return statistics.median(a.call / b.call for a, b in alike or pairs)


def measure(
    contenders: Sequence[Contender], operations: Sequence[str], sizes: Sequence[int], rounds: int
) -> Times:
    samples = defaultdict(list)
    for operation, _, contender in product(operations, range(rounds), contenders):
        lines = _run(contender, operation, [operation, *contender.arguments, *map(str, sizes)])
        rows = [line.split() for line in lines if line[:1].isdigit()]
        for size, (_bytes, call, meeting) in zip(sizes, rows, strict=True):
            samples[contender.name, operation, size].append(Sample(float(call), float(meeting)))
    return Times(operations, sizes, dict(samples))


def measure_in_one_job(
    program: Contender, operations: Sequence[str], sizes: Sequence[int], rounds: int, **more: object
) -> Times:
    """For a `program` of `bench.pytorch`."""
    order = json.dumps({"operations": operations, "sizes": sizes, "rounds": rounds} | more)
    samples = defaultdict(list)
    for line in _run(program, "a step or a call", [order], DEADLINE_SECONDS * rounds):
        if line.startswith('["'):
            name, operation, size, call = json.loads(line)
            # Python's own time hides how far apart the cores lie.
            samples[name, operation, size].append(Sample(call, 1))
    return Times(operations, sizes, dict(samples))


def _run(
    contender: Contender, what: str, arguments: Words, deadline: int = DEADLINE_SECONDS
) -> list[str]:
    with open(os.memfd_create("timer"), "wb") as shared:
        shared.truncate(SHARED_BYTES)
        path = f"/proc/{os.getpid()}/fd/{shared.fileno()}"
        # A launcher ends its ranks if it is asked to stop, but not if it is killed.
        run = subprocess.run(
            ["timeout", "--kill-after=10", str(deadline), *contender.command, path, *arguments],
            env=os.environ | contender.variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
    if run.returncode:
        how = "took too long" if run.returncode in TIMED_OUT else "failed"
        sys.exit(f"{contender.name}: {what} {how}:\n{run.stderr}")
    return run.stdout.splitlines()
