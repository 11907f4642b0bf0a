"""A script that never starts JAX's distributed system, and asks for Gloo."""

import subprocess
import sys

import checks
import groups
import jax

jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.config.update("jax_enable_x64", True)
assert jax.process_count() == 4


ALL, EXCHANGES = list(checks.OPERATIONS), ["all_to_all", "ppermute"]
names = {f"{sign}int{bits}": ["pmax"] for sign in ("", "u") for bits in (8, 16, 32, 64)}
names |= {"int32": ALL, "bfloat16": ALL, "float16": EXCHANGES, "float64": ["psum"]}
names["bool"] = [name for name in ALL if name != "psum_scatter"]
names["complex64"] = [name for name in ALL if name not in ("pmax", "pmin")]
checks.collectives(names)
try:
    checks.collectives({"float16": ["psum"]})
except checks.FAILURES as error:
    sys.stdout.write(f"{error}\n")
checks.collectives({"float32": ALL}, checks.square())
checks.partial_permutation()
checks.products()
groups.notations()
groups.other_orders()
groups.counts()

if jax.process_index() < 2:
    half = checks.line(jax.devices()[:2])
    rows = checks.spread(checks.rows_of("int32")[:2], half)
    assert (rows + 1).shape == rows.shape
    try:
        rows.sum()
    except NotImplementedError as error:
        sys.stdout.write(f"{error}\n")

worker = [sys.executable, "-c", "import sys; assert 'hccl' not in sys.modules"]
subprocess.run(worker, check=True)
sys.stdout.write(f"rank {jax.process_index()} is right\n")
