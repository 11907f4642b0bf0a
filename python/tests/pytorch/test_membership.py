"""Groups that are shrunk, aborted and reconfigured."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch._dynamo  # DDP needs it, and each forked rank would take seconds to import it.
import torch.distributed as dist
from torch.distributed.distributed_c10d import _abort_process_group
from torch.nn.parallel import DistributedDataParallel

import hccl.torch
from hccl.torch import BackendError
from ranks import FORK, ROOT, die, run_ranks

from .groups import TORCH_VERSION, needs_torch, on_ranks, run_group

BRIEF = timedelta(seconds=1)


def gathered(value, group=None):
    out = torch.empty(dist.get_world_size(group), dtype=torch.int64)
    dist.all_gather_into_tensor(out, torch.tensor([value]), group)
    return out.tolist()


def shrink_until_it_works():
    """By the manual's recipe."""
    page, scope = (ROOT / "docs/pytorch.md").read_text(), {"dist": dist, "hccl": hccl}
    exec(page[page.index("def recover") :].partition("```")[0], scope)
    return scope["recover"]()


@needs_torch(2, 14)
@on_ranks(4, may_die=[0, 2])
def test_the_default_group_shrinks_again_and_again(rank):
    dist.new_group()
    for victim, left in [(0, [1, 2, 3]), (2, [1, 3])]:
        number = gathered(rank).index(victim)
        dist.gather(
            torch.ones(1), [torch.ones(1)] * (len(left) + 1) if rank == victim else None, number
        )
        if rank == victim:
            die()
        with pytest.raises(BackendError, match=r"has exited|aborted"):
            dist.barrier()
        while not hccl.torch.lost_ranks():
            time.sleep(0.001)
        assert hccl.torch.lost_ranks() == [number]
        assert shrink_until_it_works() is dist.group.WORLD
        assert (dist.get_rank(), dist.get_backend()) == (left.index(rank), "hccl")
        assert gathered(rank) == left
        # It shares the links, or it would wait for the others.
        pair = dist.new_group([0, 1]) if dist.get_rank() else None
        dist.barrier()
        if dist.get_rank() < 2:
            assert gathered(rank, pair or dist.new_group([0, 1])) == left[:2]
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([1.0 * rank])).backward()
    assert model.module.weight.grad == 2


@needs_torch(2, 14)
def test_a_subgroup_shrinks_and_keeps_its_options(capfd, monkeypatch):
    monkeypatch.setenv("HCCL_ENTRY_LOG_ENABLE", "1")

    def body(rank):
        group = dist.new_group(group_desc="experts")
        dist.barrier(group)
        dist.barrier()
        if rank < 2:
            with pytest.raises(ValueError, match="pg_options"):
                dist.shrink_group([2], group, pg_options=7)
            pair = dist.shrink_group([2], group, pg_options=hccl.torch.Options())
            assert gathered(rank, pair) == [0, 1]
            name = pair.group_name
        assert gathered(rank) == [0, 1, 2]
        return name if rank < 2 else None

    name, *_ = run_group(3, body)
    log = capfd.readouterr().err
    assert f"process group {name[:8]} (shrunk)" in log
    assert "process group 1" + " (experts)" * (TORCH_VERSION >= (2, 16)) in log


@needs_torch(2, 14)
def test_a_frozen_rank_is_left_out():
    def body(rank):
        process = gathered(os.getpid())[2]
        dist.distributed_c10d._set_pg_timeout(BRIEF)
        dist.gather(torch.ones(1), [torch.ones(1)] * 3 if rank == 2 else None, 2)
        if rank == 2:
            os.kill(process, signal.SIGSTOP)
        with pytest.raises(BackendError, match="unresponsive"):
            dist.barrier()
        assert hccl.torch.lost_ranks() == [2]
        shrink_until_it_works()
        dist.distributed_c10d._set_pg_timeout(timedelta(minutes=1))
        assert gathered(rank) == [0, 1]
        if rank == 0:
            os.kill(process, signal.SIGKILL)

    run_group(3, body, may_die=[2])


def test_an_abort_waits_for_nothing():
    ended = FORK.Event()

    def body(rank):
        group = dist.new_group()
        if rank == 0:
            # Neither for a peer, nor for a callback, nor for a thread that is inside a call.
            released, outcomes = threading.Event(), []
            future = dist.barrier(async_op=True).get_future().then(lambda _: released.wait())
            aborting = threading.Timer(0.05, lambda: outcomes.append(_abort_process_group()))
            aborting.start()
            with pytest.raises(BackendError, match="rank 0 aborted"):
                dist.all_reduce(torch.ones(1), group=group)
            aborting.join()
            assert outcomes == [None]
            assert not future.done()
            released.set()
            assert future.wait()
            while any(it.name.startswith("hccl-close") for it in threading.enumerate()):
                time.sleep(0.001)
            ended.set()
        ended.wait()

    run_group(2, body)


@needs_torch(2, 14)
@on_ranks(2)
def test_abort_hooks_run_when_a_group_fails_or_is_aborted(rank):
    failing, aborted, seen = dist.new_group(), dist.new_group(), []
    for group in (failing, aborted):
        assert TORCH_VERSION < (2, 16) or group.supports_abort_hooks
        group.register_abort_hook(1, lambda: 1 / 0)
        group.register_abort_hook(2, lambda group=group: seen.append(group))
        group.register_abort_hook(3, lambda: seen.append("unregistered"))
        group.register_abort_hook(4, group.abort)
        group.unregister_abort_hook(3)
    with pytest.raises(ValueError, match="rank"):
        dist.broadcast(torch.ones(1), group=failing, group_src=7)
    assert not seen
    with pytest.raises(BackendError, match=r"count|aborted"):
        dist.all_reduce(torch.ones(1 + rank), group=failing)
    assert seen == [failing]
    aborted.abort()
    assert seen == [failing, aborted]
    with pytest.raises(ValueError, match="SHRINK_ABORT"):
        dist.shrink_group([1 - rank], aborted)
    dist.barrier()


@needs_torch(2, 14)
def test_a_group_is_reconfigured(tmp_path):
    def body(rank):
        store = dist.FileStore(str(tmp_path / "store"), -1)

        def reconfigure(uuid, ranks, kind=list, **options):
            store.set(f"{uuid}/{rank}", dist._get_reconfigure_handle())
            handles = kind(store.get(f"{uuid}/{it}").decode() for it in ranks)
            assert dist._reconfigure(uuid, handles, **options).wait()
            assert (dist.get_rank(), dist.get_world_size()) == (ranks.index(rank), len(ranks))
            assert gathered(rank) == ranks
            return handles

        dist.init_process_group(
            "hccl", store=store, rank=rank, world_size=4, enable_reconfigure=True
        )
        group, hooked = dist.group.WORLD, []
        assert dist._supports_reconfigure()
        with pytest.raises(BackendError, match="call reconfigure first"):
            dist.barrier()
        with pytest.raises(ValueError, match="must include this rank's"):
            dist._reconfigure(0, ["another's"])
        if rank < 3:
            reconfigure(1, [0, 1, 2], set)
            group.register_abort_hook(1, lambda: hooked.append(rank))
            posted = dist.irecv(torch.empty(1), (rank + 1) % 3)
            handles = reconfigure(2, [2, 0, 1])
            with pytest.raises(BackendError, match=r"aborted|closed"):
                posted.wait()
            assert not hooked
            dist.gather(torch.ones(1), [torch.ones(1)] * 3 if rank == 0 else None, 1)
            if rank == 0:
                die()
            with pytest.raises(BackendError, match="rank 1 has exited"):
                dist.barrier()
            assert hooked
            with pytest.raises(BackendError, match="missing"):
                dist._reconfigure(3, handles, timeout=timedelta(milliseconds=100))
            group.abort()
        reconfigure(4, [3, 1, 2])
        assert dist.group.WORLD is group
        model = DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([3.0 * rank])).backward()
        assert model.module.weight.grad == 6
        assert gathered(rank, dist.new_group()) == [3, 1, 2]
        assert not dist._supports_reconfigure(dist.new_group())
        dist.destroy_process_group()

    run_ranks(4, body, may_die=[0])
