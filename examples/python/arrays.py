"""Averages an array. Start it with `hccl run -n 4 python arrays.py`."""

import hccl

with hccl.Communicator.from_env() as world:
    # Any array works. Peers read this kind where it lies.
    data = hccl.zeros((1000, 1000), "float32")
    data += world.rank
    world.all_reduce(data, op="avg")
    if world.rank == 0:
        print(f"mean of {world.size} ranks: {data.mean()}")
