"""Trains a small network while ranks are killed and replaced, and ends as if none had been.

Start it with `hccl run -n 4 --restart 3 python elastic_training.py`, and kill the processes that it
lists. An argument gives the number of steps.
"""

import hashlib
import os
import sys
import time

import numpy as np
from numpy.typing import NDArray

import hccl

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 3000
# A step's batch has this many parts, however many ranks there are to share them.
PARTS, INPUTS, HIDDEN = 8, 16, 32

Array = NDArray[np.float64]


def say(line: str) -> None:
    # In one piece, since the ranks share their output.
    print(f"{line}\n", end="", flush=True)


def gradient(weights: Array, step: int, part: int) -> Array:
    """That of the squared error on one part of a batch."""
    inputs = np.random.default_rng([step, part]).normal(size=(32, INPUTS))
    hidden = np.tanh(inputs @ weights[:-1])
    error = (hidden @ weights[-1] - np.sin(inputs[:, 0])) / len(inputs)
    return np.vstack([inputs.T @ (np.outer(error, weights[-1]) * (1 - hidden**2)), error @ hidden])


def catch_up(world: hccl.Communicator, step: int, weights: Array) -> tuple[int, Array]:
    """Newcomers are at step 0, and some ranks may have finished the step in which others failed."""
    steps = np.empty(world.size, int)
    world.all_gather(np.array(step), steps)
    # A call that fails may leave its output half written.
    latest = weights.copy()
    world.broadcast(latest, root=int(steps.argmax()))
    if world.rank == 0:
        say(f"{world.size} ranks go on from step {steps.max()}")
    return int(steps.max()), latest


def train(world: hccl.Communicator, step: int, weights: Array) -> tuple[int, Array]:
    # Each part has a row of its own, so that the sum does not depend on who works out which.
    parts = np.zeros((PARTS, *weights.shape))
    for part in range(world.rank, PARTS, world.size):
        parts[part] = gradient(weights, step, part)
    world.all_reduce(parts)
    time.sleep(0.005)
    return step + 1, weights - 0.1 * parts.mean(axis=0)


def regroup(failed: hccl.Communicator) -> hccl.Communicator:
    """More ranks may die meanwhile. A failed attempt adds them to the lost."""
    while True:
        try:
            return failed.shrink(failed.lost_ranks())
        except hccl.Error as error:
            if error.kind not in ("peer_lost", "timeout", "mismatch"):
                raise


def main() -> None:
    world, is_in_step = hccl.Communicator.join(), False
    say(f"rank {world.rank} is process {os.getpid()}")
    step, weights = 0, np.random.default_rng(0).normal(scale=0.2, size=(INPUTS + 1, HIDDEN))
    while step < STEPS:
        try:
            if not is_in_step:
                (step, weights), is_in_step = catch_up(world, step, weights), True
            elif grown := world.grow():
                world, is_in_step = grown, False
            else:
                step, weights = train(world, step, weights)
        except hccl.Error as error:
            sys.stderr.write(f"{error}\n")
            world, is_in_step = regroup(world), False
    if world.rank == 0:
        say(f"the weights' digest is {hashlib.sha256(weights.tobytes()).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
