"""Errors, timeouts, interruptions and options."""

import signal
import time
import types
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import DistBackendError
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import hccl.torch
from ranks import FORK, die, interrupt_soon, run_ranks

from .groups import TORCH_VERSION, needs_torch, on_ranks, run_group

BRIEF = timedelta(seconds=1)
FUTURE_ERROR = DistBackendError if TORCH_VERSION >= (2, 16) else RuntimeError


def assert_blames(ranks, message, function, *arguments, **options):
    with pytest.raises(DistBackendError, match=message) as caught:
        function(*arguments, **options)
    assert isinstance(caught.value, hccl.torch.BackendError)
    assert caught.value.ranks == ranks


@on_ranks(3, may_die=[1])
def test_a_dead_rank_is_named(rank):
    other = dist.new_group()
    dist.gather(torch.ones(1), [torch.ones(1)] * 3 if rank == 1 else None, 1)
    if rank == 1:
        die()
    work = dist.all_reduce(torch.ones(1), async_op=True)
    with pytest.raises(FUTURE_ERROR, match="rank 1 has exited"):
        work.get_future().wait()
    assert_blames([1], "rank 1 has exited", work.wait)
    assert_blames([1], "rank 1 has exited", dist.barrier, other)


@on_ranks(2, may_die=[1])
def test_ddp_raises_when_a_rank_dies(rank):
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    if rank == 1:
        die()
    with pytest.raises(FUTURE_ERROR, match="rank 1 has exited"):
        loss.backward()


@on_ranks(2)
def test_a_mismatch_names_both_ranks(rank):
    assert_blames([0, 1], "count", dist.all_reduce, torch.ones(1 + rank))


@on_ranks(2)
def test_8_bit_floats_of_different_types_are_not_reduced(rank):
    data = torch.ones(1).to((torch.float8_e4m3fn, torch.float8_e5m2)[rank])
    assert_blames([0, 1], "f8e4m3 on rank 0", dist.all_reduce, data)


def test_a_failed_allocation_is_a_backend_error(monkeypatch):
    def body(_):
        options = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        with pytest.raises(hccl.torch.BackendError, match=r"hccl: .*bytes") as caught:
            dist.init_process_group("hccl", **options)
        assert isinstance(caught.value, MemoryError)

    monkeypatch.setattr("hccl.torch._joining.Communicator", lambda *_: hccl.zeros(1 << 60, "b"))
    run_ranks(1, body)


def test_the_clock_of_a_receive_runs_only_during_a_wait(capfd, monkeypatch):
    monkeypatch.setenv("HCCL_STALL_WARNING", "1")
    meeting = FORK.Barrier(2)

    def body(rank):
        group = dist.new_group(timeout=BRIEF)
        if rank == 0:
            outs = [torch.zeros(2), torch.zeros(2), torch.zeros(4)[::2], torch.zeros(2)]
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
                works = [dist.irecv(out, 1, group, tag) for tag, out in enumerate(outs)]
            futures = [work.get_future() for work in works[1:]]
            time.sleep(2 * BRIEF.total_seconds())
            assert "stall warning" not in capfd.readouterr().err
        meeting.wait()
        if rank == 0:
            futures[0].wait()
            assert outs[1].tolist() == [1, 1]
            assert_blames([1], "timeout has passed", works[0].wait)
            for future in futures[1:]:
                with pytest.raises(FUTURE_ERROR, match="timeout has passed"):
                    future.wait()
        else:
            dist.send(torch.ones(2), 0, group, tag=1)
        meeting.wait()

    run_group(2, body)


def test_a_groups_timeout_names_the_late_rank():
    meeting = FORK.Barrier(3)

    def body(rank):
        group, late = (
            dist.new_group(timeout=BRIEF),
            "rank 2, which is alive but late.*raise the communicator's timeout",
        )
        meeting.wait()
        if rank < 2:
            assert_blames([2], late, dist.all_reduce, torch.ones(1), group=group)
        meeting.wait()
        dist.barrier()

    run_group(3, body)


@needs_torch(2, 16)
def test_the_timeout_can_be_changed_for_a_call_or_for_good():
    meeting = FORK.Barrier(2)

    def body(rank):
        first, second = dist.new_group(), dist.new_group()
        if rank == 0:
            assert_blames([1], "timeout has passed", dist.barrier, first, timeout=BRIEF)
            dist.set_timeout(BRIEF, second)
            assert_blames([1], "timeout has passed", dist.recv, torch.ones(1), 1, second)
        meeting.wait()

    run_group(2, body)


@needs_torch(2, 14)
@on_ranks(3)
def test_a_monitored_barrier_names_the_late_rank_to_all(rank):
    dist.monitored_barrier()
    if rank == 2:
        dist.barrier()
    timeout = timedelta(seconds=2)
    assert_blames([2], "Rank 2 failed to pass", dist.monitored_barrier, timeout=timeout)
    if rank < 2:
        dist.barrier()
    dist.monitored_barrier()


@needs_torch(2, 14)
@on_ranks(2)
def test_no_tag_meets_a_monitored_barrier(rank):
    tags = [0, 1, -1, 2**31 - 1, -(2**31)]
    works = [dist.irecv(torch.empty(1), 1 - rank, tag=tag) for tag in tags]
    dist.monitored_barrier()
    works += [dist.isend(torch.ones(1), 1 - rank, tag=tag) for tag in tags]
    assert all(work.wait() for work in works)


@pytest.mark.parametrize(
    "call",
    [dist.barrier, lambda: dist.barrier(async_op=True).wait(), lambda: dist.recv(torch.ones(1), 1)],
    ids=["blocking", "work", "recv"],
)
def test_ctrl_c_ends_a_wait_and_the_group_can_be_destroyed(call):
    ended = FORK.Event()

    def body(rank):
        if rank == 0:
            interrupt_soon()
            with pytest.raises(KeyboardInterrupt):
                call()
            dist.destroy_process_group()
            ended.set()
        ended.wait()

    run_group(2, body)


@pytest.mark.parametrize("kind", ["plain", "hook", "static_graph"])
def test_ctrl_c_ends_ddps_backward(kind):
    ended = FORK.Event()

    def body(rank):
        model = DistributedDataParallel(torch.nn.Linear(2, 2), static_graph=kind == "static_graph")
        if kind == "hook":
            model.register_comm_hook(None, fp16_compress_hook)
        loss = model(torch.ones(2)).sum()
        if rank == 0:
            interrupt_soon()
            with pytest.raises(KeyboardInterrupt):
                loss.backward()
            dist.destroy_process_group()
            ended.set()
        ended.wait()

    run_group(2, body)


def test_a_handler_that_does_not_interrupt_leaves_backward_alone():
    waiting = FORK.Event()

    def body(rank):
        model, signals = DistributedDataParallel(torch.nn.Linear(2, 2)), []
        loss = model(torch.ones(2)).sum()
        if rank == 0:
            signal.signal(signal.SIGALRM, lambda number, _: signals.append(number))
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            waiting.set()
        else:
            waiting.wait()
            time.sleep(0.6)
        loss.backward()
        return signals

    assert run_group(2, body) == [[signal.SIGALRM], []]


@on_ranks(2)
def test_an_abort_reaches_the_other_ranks(rank):
    if rank == 0:
        dist.recv(torch.ones(1), 1)
        dist.distributed_c10d._abort_process_group()
    else:
        dist.send(torch.ones(1), 0)
        assert_blames([0], "rank 0 aborted", dist.barrier)


def test_a_rank_that_never_starts_is_named():
    def body(_):
        options = {"store": dist.HashStore(), "world_size": 3, "timeout": BRIEF}
        assert_blames([1, 2], "rank 1, rank 2", dist.init_process_group, "hccl", rank=0, **options)
        assert_blames(
            [0],
            "rank 0",
            dist.init_process_group,
            "hccl",
            rank=1,
            **options | {"store": dist.HashStore()},
        )
        interrupt_soon()
        with pytest.raises(KeyboardInterrupt):
            dist.init_process_group("hccl", rank=0, **options | {"timeout": timedelta(hours=1)})

    run_ranks(1, body)


def test_options_apply_to_their_own_group(capfd, monkeypatch):
    monkeypatch.setenv("HCCL_ENTRY_LOG_ENABLE", "1")

    def body(rank):
        def group(**config):
            return dist.new_group(pg_options=types.SimpleNamespace(hccl_config=config))

        with pytest.warns(UserWarning, match="unknown key 'colour'"):
            dist.barrier(group(colour=1, qos_service_level=0xFFFFFFFF, qos_traffic_class=133))
        # The default group's size is not inherited, or these would differ.
        dist.barrier(group(hccl_buffer_size=200) if rank else group())
        with pytest.raises(DistBackendError, match="hcclBufferSize"):
            dist.barrier(group(hccl_buffer_size=1 + rank))
        for key, value in [
            ("hccl_buffer_size", 0),
            ("group_name", "x" * 33),
            ("qos_service_level", 8),
            ("hccl_op_expansion_mode", "1"),
        ]:
            with pytest.raises(ValueError, match=key):
                group(**{key: value})
        dist.barrier()

    config = {"hccl_buffer_size": 64, "group_name": "data_parallel", "hccl_op_expansion_mode": 1}
    run_group(2, body, pg_options=hccl.torch.Options(config))
    assert "data_parallel" in capfd.readouterr().err


def test_the_default_groups_options_reach_the_links(monkeypatch):
    def join(*arguments):
        # Joining would refuse these, unless the options replace them.
        monkeypatch.setenv("HCCL_RDMA_SL", "8")
        monkeypatch.setenv("HCCL_RDMA_TC", "256")
        return hccl.Communicator(*arguments)

    monkeypatch.setattr("hccl.torch._joining.Communicator", join)
    options = hccl.torch.Options({"qos_service_level": 3, "qos_traffic_class": 8})
    run_group(2, lambda rank: dist.barrier(), pg_options=options)
