"""JAX's collectives between processes on CPUs. Import this before `jax`."""

import os

from .. import _native

__all__ = ["initialize"]

# jaxlib reads these once, as it is loaded. `dlmopen` would give it a second copy of the library.
os.environ["MPITRAMPOLINE_LIB"] = _native.__file__
os.environ.pop("MPITRAMPOLINE_DLOPEN_MODE", None)
os.environ.pop("MPITRAMPOLINE_DELAY_INIT", None)


def initialize() -> None:
    """Has this library run JAX's collectives. Call it before JAX computes anything.

    It joins the job that a launcher started, and calls `jax.distributed.initialize` for it. If the
    program has called that already, it joins JAX's processes instead. Later calls do nothing.
    """
    from . import _backend

    _backend.initialize()
