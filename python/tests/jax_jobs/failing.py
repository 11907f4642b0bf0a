"""Starts JAX's distributed system itself. Then rank 1 raises, while rank 0 waits for it."""

import os
import re
import sys
from pathlib import Path

import checks
import jax
from jax._src.distributed import global_state

rank = int(os.environ["RANK"])
if sys.argv[1] == "detected":
    jax.distributed.initialize()
else:
    address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
    # Not the launcher's order, which errors would then show.
    rank = 1 - rank
    jax.distributed.initialize(address, 2, rank, [0])
    sockets = Path("/proc/net/tcp").read_text() + Path("/proc/net/tcp6").read_text()
    on_every_interface = rf" 0+:{int(os.environ['MASTER_PORT']):04X} 0+:0000 0A "
    assert not re.search(on_every_interface, sockets)
assert jax.process_index() == rank

rows = checks.spread(checks.rows_of("int32")[:2], checks.line())
assert rows.sum() == checks.rows_of("int32")[:2].sum()
if rank == 1:
    global_state.client.blocking_key_value_get("summed", 60_000)
    raise ValueError("a bug of the script")
global_state.client.key_value_set("summed", "yes")
try:
    rows.sum().block_until_ready()
except checks.FAILURES as error:
    print(f"rank 0 was told: {error}", flush=True)
