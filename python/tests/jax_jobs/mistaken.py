"""One process, which makes two mistakes."""

import hccl.jax

# isort: split
import jax
import jax.extend.backend
import pytest

jax.config.update("jax_num_cpu_devices", 2)
jax.devices()
with pytest.raises(RuntimeError, match="before any computation"):
    hccl.jax.initialize()

jax.extend.backend.clear_backends()
hccl.jax.initialize()
ones = jax.numpy.ones(2)
hccl.jax.initialize()
with pytest.raises(NotImplementedError, match="this process has 2 CPU devices"):
    jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(ones)
