"""Trains on two servers, until rank 3 is killed."""

import os
import signal
import sys

import hccl.jax

# isort: split
import checks
import jax
from jax._src.distributed import global_state

hccl.jax.initialize()
checks.collectives({"float32": list(checks.OPERATIONS)}, length=1 << 19)
checks.training()

rank, mesh = jax.process_index(), checks.line()
psum = checks.on_ranks(lambda row: jax.lax.psum(row, "i"), mesh)
rows = checks.spread(checks.rows_of("float32"), mesh)
psum(rows).block_until_ready()
global_state.client.wait_at_barrier("summed", 60_000)
if rank == 3:
    os.kill(os.getpid(), signal.SIGKILL)
try:
    psum(rows).block_until_ready()
except checks.FAILURES as error:
    sys.stdout.write(f"survivor {rank}: {error}\n")
    sys.stdout.flush()
# JAX ends every process once rank 0 has gone, and at exit it would wait for rank 3.
if rank == 0:
    for other in (1, 2):
        global_state.client.blocking_key_value_get(f"told {other}", 60_000)
else:
    global_state.client.key_value_set(f"told {rank}", "yes")
os._exit(0)
