"""How processes start, fork and end."""

import os
import re
import runpy
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed import DistBackendError
from torch.utils.data import DataLoader

from ranks import DEADLINE, ROOT, die, output_of, run_ranks, started

from .groups import free_port, needs_torch, on_ranks

SCRIPTS = Path(__file__).with_name("scripts")
EXAMPLES = ROOT / "examples/python"


def sum_ranks(rank, method):
    dist.init_process_group("hccl", method, rank=rank, world_size=2)
    dist.all_reduce(data := torch.tensor([rank + 1]))
    assert data == 3
    dist.destroy_process_group()


def test_spawn_with_tcp():
    method = f"tcp://127.0.0.1:{free_port()}"
    run_ranks(1, lambda _: torch.multiprocessing.spawn(sum_ranks, (method,), 2))


def test_a_store_may_hold_the_remains_of_earlier_groups(tmp_path):
    def body(rank, size, order):
        store = dist.FileStore(str(tmp_path / "store"), -1)
        for first in order:
            # Whoever comes first finds only what is stale.
            if rank != first:
                time.sleep(0.1)
            dist.init_process_group("hccl", store=store, rank=rank, world_size=size)
            dist.all_reduce(data := torch.ones(1))
            assert data == size
            dist.destroy_process_group()

    def lonely(rank):
        store = dist.FileStore(str(tmp_path / "store"), -1)
        with pytest.raises(DistBackendError, match="missing"):
            dist.init_process_group("hccl", None, timedelta(milliseconds=200), 3, rank, store)

    run_ranks(2, lambda rank: body(rank, 2, [0, 1, 0]))
    for _ in range(2):
        run_ranks(3, lambda rank: body(rank, 3, [2, 0]))
        run_ranks(2, lonely)


@needs_torch(2, 14)
def test_torchrun_restarts_a_job_on_two_servers():
    isolated = ["unshare", "--map-root-user", "--mount", "--net"]
    if subprocess.run([*isolated, "ip", "link", "add", "type", "veth"], check=False).returncode:
        pytest.skip("it needs user namespaces and iproute2")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"]
    torchrun += ["--master-addr=192.0.2.1", SCRIPTS / "restarting.py"]
    environment = {name: value for name, value in os.environ.items() if "IFNAME" not in name}
    output = output_of(*isolated, "sh", SCRIPTS / "two_servers.sh", *torchrun, env=environment)
    assert "rank 1 has exited" in output
    assert sorted(re.findall(r"attempt (\d): rank (\d) has \[3]", output)) == [
        ("1", "0"),
        ("1", "1"),
    ]


@on_ranks(2)
def test_data_loader_workers_fork_during_a_call(rank):
    for _ in range(3):
        work = dist.all_reduce(data := torch.ones(2_000_000), async_op=True)
        future = work.get_future()
        loader = DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
        for item in loader:
            dist.all_reduce(item)
        assert item == 6
        assert (future.wait()[0] == 2).all()
        assert (data == 2).all()


@on_ranks(2, may_die=[1])
def test_a_forked_child_is_refused_and_does_not_hide_a_death(rank):
    def refused(_):
        with pytest.raises(DistBackendError, match="before a fork"):
            dist.barrier()

    run_ranks(1, refused)
    dist.barrier()
    if rank == 1:
        if os.fork() == 0:
            signal.pause()
        die()
    with pytest.raises(DistBackendError, match="rank 1 has exited"):
        dist.recv(torch.ones(1), 1)


def test_a_script_that_never_destroys_its_group_exits_cleanly(tmp_path):
    output = output_of(sys.executable, SCRIPTS / "exits.py", tmp_path, "50", deadline=600)
    assert output == "100 clean\n"


def test_a_script_that_fails_tells_its_peers_at_once(tmp_path):
    script = """if True:
        import sys, torch.distributed as dist, hccl.torch
        dist.init_process_group("hccl", sys.argv[1], rank=1, world_size=2)
        dist.barrier(dist.new_group(), async_op=True).get_future()
        raise KeyError
    """

    def peer(_):
        dist.init_process_group("hccl", method, rank=0, world_size=2)
        with pytest.raises(DistBackendError, match="rank 1 aborted"):
            dist.recv(torch.ones(1), 1)

    method = f"file://{tmp_path}/store"
    with started(sys.executable, "-c", script, method) as failing:
        run_ranks(1, peer)
        assert failing.wait(DEADLINE) == 1


def run_example(name, *arguments):
    """With the variables that torchrun sets."""
    port = free_port()

    def body(rank):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2")
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2")
        sys.argv[1:] = arguments
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        sys.stdout.flush()

    run_ranks(2, body)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp2"])
def test_the_gpt_example_learns(parallel, capfd):
    run_example("torch_gpt.py", f"--parallel={parallel}", "--width=32", "--steps=10")
    first, last = re.search(r"loss (\S+) -> (\S+),", capfd.readouterr().out).groups()
    assert float(last) < float(first) - 0.5
