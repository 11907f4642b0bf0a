"""JAX on this library. Each job is a script in `jax_jobs`."""

import ctypes
import os
import re
import subprocess
import sys

import numpy
import pytest

import hccl
from hccl import _native
from ranks import DEADLINE, ROOT, output_of, run_ranks, started

JOBS = ROOT / "python/tests/jax_jobs"
# gRPC would send even loopback traffic to a proxy.
ENVIRONMENT = {name: it for name, it in os.environ.items() if "_proxy" not in name.lower()}
ENVIRONMENT |= {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}


def run(ranks, script, *arguments):
    launcher = [sys.executable, "-m", "hccl", "run", "-n", str(ranks), "--jax"]
    return [*launcher, sys.executable, JOBS / script, *arguments]


def test_an_unedited_script_gets_what_one_process_computes():
    output = output_of(*run(4, "unedited.py"), env=ENVIRONMENT)
    assert sorted(re.findall(r"rank (\d) is right", output)) == list("0123")
    assert output.count("has collectives on 2 of the 4 devices") == 2
    assert output.count("Unsupported primitive type for reduction: f16") == 4
    assert "Gloo" not in output


@pytest.mark.parametrize("arguments", ["detected", "given"])
def test_a_script_that_starts_jax_itself_hears_of_a_peers_exception(arguments):
    with started(*run(2, "failing.py", arguments), env=ENVIRONMENT) as job:
        output, _ = job.communicate(timeout=DEADLINE)
    assert re.search(r"rank 0 was told: .*rank 1 aborted", output), output
    assert job.returncode == 1


def test_two_servers_train_and_name_a_killed_rank():
    isolated = ["unshare", "--map-root-user", "--mount", "--net"]
    if subprocess.run([*isolated, "ip", "link", "add", "type", "veth"], check=False).returncode:
        pytest.skip("it needs user namespaces and iproute2")
    servers = ["sh", ROOT / "python/tests/pytorch/scripts/two_servers.sh"]
    two_ranks = 'for it in 0 1; do RANK=$((2 * PET_NODE_RANK + it)) "$@" & done; wait'
    command = [*isolated, *servers, "sh", "-c", two_ranks, "sh", sys.executable, JOBS / "killed.py"]
    environment = {name: it for name, it in ENVIRONMENT.items() if "IFNAME" not in name}
    environment |= {"WORLD_SIZE": "4", "MASTER_ADDR": "192.0.2.1", "HCCL_TOKEN": "0123456789" * 4}
    output = output_of(*command, env=environment)
    told = re.findall(r"survivor (\d): .*rank 3 has exited", output)
    assert sorted(told) == list("012"), output


def test_importing_jax_first_is_explained():
    script = "import jax, hccl.jax; hccl.jax.initialize()"
    with started(sys.executable, "-c", script, env=ENVIRONMENT) as process:
        output, _ = process.communicate(timeout=DEADLINE)
    assert "put `import hccl.jax` above `import jax`" in output
    assert process.returncode == 1


def test_a_late_start_and_several_devices_are_refused():
    output_of(sys.executable, JOBS / "mistaken.py", env=ENVIRONMENT)


class Mpi:
    """The library as MPItrampoline sees it."""

    library = ctypes.CDLL(_native.__file__)

    def __getattr__(self, name):
        if name.isupper():
            return ctypes.c_void_p.in_dll(self.library, f"MPIABI_{name}")
        return getattr(self.library, f"MPIABI_{name}")

    def text(self, code):
        buffer, length = ctypes.create_string_buffer(1024), ctypes.c_int()
        assert self.Error_string(code, buffer, ctypes.byref(length)) == 0
        return buffer.raw[: length.value].decode()


def test_what_jax_does_not_call_fails_with_a_sentence(capfd):
    mpi = Mpi()
    sentence = mpi.text(mpi.Barrier(mpi.COMM_WORLD))
    assert sentence.startswith("MPI_Barrier is not supported: hccl serves only the calls that JAX")
    assert capfd.readouterr().err == f"hccl: {sentence}\n"
    assert "call hccl.jax.initialize()" in mpi.text(mpi.Comm_rank(mpi.COMM_WORLD, None))


def test_calls_that_a_script_cannot_easily_cause():
    root = hccl.root_info()

    def body(rank):
        mpi, handle = Mpi(), ctypes.c_void_p()
        communicator = hccl.Communicator(root, rank, 2)
        _native.jax_serve(communicator)
        factors = numpy.array([[1 + 2j, 3j], [2 - 1j, 1 + 1j]], "complex64")
        product = numpy.zeros(1, "complex64")
        buffers, world = (factors[rank].ctypes, product.ctypes), mpi.COMM_WORLD

        def scatter(counts, datatype, op):
            counts = (ctypes.c_int * 2)(*counts)
            return mpi.text(mpi.Reduce_scatter(*buffers, counts, datatype, op, world))

        assert scatter([1, 1], mpi.C_COMPLEX, mpi.PROD) == "no error"
        assert product == factors.prod(0)[rank]
        assert "unequal counts" in scatter([1, 0], mpi.FLOAT, mpi.SUM)
        assert "under 2 GiB" in scatter([-1, -1], mpi.FLOAT, mpi.SUM)
        assert "this datatype is not" in scatter([1, 1], mpi.LONG_DOUBLE, mpi.SUM)
        assert "this reduction is not" in scatter([1, 1], mpi.C_COMPLEX, mpi.MAX)

        # JAX ignores the result of a split, so the next call must fail too.
        assert mpi.Comm_split(world, 0, 1, ctypes.byref(handle)) != 0
        code = mpi.Allreduce(*buffers, 1, mpi.FLOAT, mpi.SUM, handle)
        assert "ranks [0, 1] are starting collectives on different groups" in mpi.text(code)
        assert mpi.Finalize() == mpi.Comm_free(ctypes.byref(handle)) == 0
        assert mpi.Comm_free(ctypes.byref(handle)) != 0
        return mpi.Allreduce(*buffers, 1, mpi.FLOAT, mpi.SUM, world)

    assert run_ranks(2, body) == [0, 0]
