"""Asynchronous calls, their futures, and their place in profiles."""

import os
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed import DistBackendError

from hccl.torch import _overlap as overlap
from hccl.torch import _recorder as recorder
from ranks import FORK

from .groups import on_ranks, run_group


def signal(rank):
    dist.send(torch.empty(0), rank)


def await_signal(rank):
    dist.recv(torch.empty(0), rank)


@pytest.mark.parametrize("count", [1, 50_000, 4_000_000])
def test_a_call_finishes_while_its_caller_does_something_else(count):
    finished = FORK.Event()

    def body(rank):
        work = dist.all_reduce(data := torch.ones(count), async_op=True)
        if rank == 0:
            finished.wait()
        work.wait()
        finished.set()
        assert (data == 2).all()

    run_group(2, body)


@on_ranks(2)
def test_a_large_call_finishes_though_no_rank_waits(rank):
    work = dist.all_reduce(data := torch.ones(100_000), async_op=True)
    while not (data == 2).all():
        time.sleep(0.001)
    work.wait()


@pytest.mark.skipif(
    torch.__version__.startswith(("2.14.", "2.15.")), reason="PyTorch never asks for these"
)
@on_ranks(2)
def test_work_can_be_polled(rank):
    if rank == 1:
        await_signal(0)
    work = dist.all_reduce(data := torch.ones(2, 2).t(), async_op=True)
    if rank == 0:
        assert not work.is_completed()
        with pytest.raises(DistBackendError, match="Timed out"):
            work.wait(timedelta(milliseconds=10))
        signal(1)
    while not work.is_completed():
        time.sleep(0.001)
    assert (data == 2).all()
    assert work.result()[0].data_ptr() == data.data_ptr()


@on_ranks(2)
def test_forgotten_work_has_its_result_after_a_barrier(rank):
    dist.all_gather(
        outs := [torch.empty(1), torch.empty(1)], torch.tensor([rank + 1.0]), async_op=True
    )
    dist.barrier()
    assert torch.cat(outs).tolist() == [1, 2]


@on_ranks(2)
def test_a_late_wait_writes_nothing(rank):
    if rank == 1:
        await_signal(0)
    outs = torch.full((3, 2, 2), 0.5)
    works = [
        dist.all_gather([*outs[0]], torch.ones(2), async_op=True),
        dist.all_reduce(outs[1].t(), async_op=True),
        dist.irecv(outs[2].t(), 1 - rank, tag=1),
        dist.isend(torch.ones(2, 2), 1 - rank, tag=1),
    ]
    if rank == 0:
        signal(1)
    while not (outs == 1).all():
        time.sleep(0.001)
    outs.fill_(7)
    for work in works:
        work.wait()
    assert (outs == 7).all()


@on_ranks(2)
def test_a_copied_result_does_not_replace_a_later_one(rank):
    for async_op in (False, True):
        if rank == 1:
            await_signal(0)
        out = torch.zeros(2)
        first = dist.all_gather([*out.split(1)], torch.ones(1), async_op=True)
        if rank == 0 and not async_op:
            signal(1)
        second = dist.all_gather_into_tensor(out, torch.tensor([2.0]), async_op=async_op)
        if async_op:
            if rank == 0:
                signal(1)
            second.wait()
        first.wait()
        assert out.tolist() == [2, 2]


@on_ranks(2)
def test_callbacks_run_in_order_without_a_wait(rank):
    if rank == 1:
        await_signal(0)
    seen, all_seen = [], threading.Event()
    for number in range(20):
        future = dist.all_reduce(torch.tensor([number]), async_op=True).get_future()
        last = future.then(lambda it: seen.append(it.value()[0].item()))
    last.add_done_callback(lambda _: all_seen.set())
    if rank == 0:
        signal(1)
        all_seen.wait()
        assert seen == list(range(0, 40, 2))


@on_ranks(2)
def test_asking_for_a_large_calls_future_does_not_wait_for_a_late_rank(rank):
    if rank == 1:
        await_signal(0)
    data = torch.ones(4_000_000)
    future = dist.all_reduce(data, async_op=True).get_future()
    if rank == 0:
        assert not future.done()
        signal(1)
    assert future.wait()[0].eq(2).all()


@pytest.mark.parametrize(
    ("cores", "servers", "count", "lingers"),
    [
        (2, [0, 0], 1 << 20, True),
        (2, [0, 0], 1, False),
        (2, [0, 1], 1 << 20, False),
        (4, [0, 0], 1 << 20, False),
    ],
)
def test_a_caller_keeps_only_a_call_that_cannot_overlap(
    cores, servers, count, lingers, monkeypatch
):
    monkeypatch.setattr(overlap, "_MACHINE_CORES", cores)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    world = SimpleNamespace(size=2, servers=servers)
    assert (overlap.linger_for(world, [torch.empty(count)]) > overlap.LINGER) == lingers


@on_ranks(2)
def test_a_callback_may_wait_for_a_further_future(rank):
    def again(future):
        work = dist.all_reduce(future.value()[0], async_op=True)
        further = work.get_future()
        signal(1)
        return further.wait()

    if rank == 0:
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again)
        signal(1)
        assert future.wait()[0] == 4
    else:
        data = torch.ones(1)
        for _ in range(2):
            await_signal(0)
            dist.all_reduce(data)


@on_ranks(2)
def test_the_future_of_a_receive_holds_up_no_other(rank):
    if rank == 0:
        received = dist.irecv(torch.empty(1), 1, tag=1).get_future()
        passed = dist.barrier(async_op=True).get_future()
        signal(1)
        passed.wait()
        signal(1)
        assert received.wait()[0] == 7
    else:
        await_signal(0)
        dist.barrier()
        await_signal(0)
        dist.send(torch.tensor([7.0]), 0, tag=1)


@on_ranks(2)
def test_unfinished_futures_take_no_thread_each(rank):
    if rank == 1:
        await_signal(0)
    before, outs = len(os.listdir("/proc/self/task")), torch.zeros(150, 1)
    works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(50)][::-1]
    if rank == 0:
        works += [dist.irecv(out, 1, tag=1 + tag) for tag, out in enumerate(outs)]
    futures = [work.get_future() for work in works]
    if rank == 0:
        # The flight recorder's calls share a thread of their own.
        assert len(os.listdir("/proc/self/task")) <= before + 3 + recorder.is_on()
        signal(1)
    else:
        for tag in range(150):
            dist.send(torch.tensor([2.0]), 0, tag=1 + tag)
    assert all(value[0] == 2 for value in torch.futures.wait_all(futures))


@on_ranks(2)
def test_the_callback_of_a_receive_may_wait_for_another(rank):
    if rank == 0:
        first, second = (dist.irecv(torch.empty(1), 1, tag=tag).get_future() for tag in (1, 2))
        both = first.then(lambda _: (signal(1), second.wait())[1])
        signal(1)
        assert both.wait()[0] == 2
    else:
        for tag in (1, 2):
            await_signal(0)
            dist.send(torch.tensor([1.0 * tag]), 0, tag=tag)


@on_ranks(2)
def test_a_thousand_transfers_may_be_unfinished(rank):
    outs, peer = torch.empty(1000, 3000), 1 - rank
    works = [dist.irecv(out, peer, tag=tag) for tag, out in enumerate(outs)]
    works += [
        dist.isend(torch.full((3000,), 1.0 * tag), peer, tag=tag) for tag in range(1000)[::-1]
    ]
    for work in works:
        work.wait()
    assert (outs == torch.arange(1000).unsqueeze(1)).all()


@on_ranks(2)
def test_a_wait_lets_other_threads_run(rank):
    if rank == 0:
        threading.Timer(0.1, signal, [1]).start()
    else:
        await_signal(0)
    dist.barrier()


@on_ranks(2)
def test_calls_appear_in_the_profiler(rank):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(torch.ones(1))
        dist.broadcast(torch.ones(1), 0, async_op=True).get_future().wait()
        (signal, await_signal)[rank](1 - rank)
    names = {event.name for event in profile.events()}
    assert {"hccl:all_reduce", "hccl:broadcast", ("hccl:send", "hccl:recv")[rank]} <= names
    assert "hccl:wait" in names


@on_ranks(2)
def test_calls_may_outlast_the_profiler(rank):
    for _ in range(3):
        if rank == 1:
            await_signal(0)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(600)]
        # It takes the place of what the profiler has freed.
        memory = [bytearray(b"\1") * (1 << bits) for bits in range(10, 19) for _ in range(8)]
        if rank == 0:
            signal(1)
        assert all(work.get_future().wait()[0] == 2 for work in works)
        assert all(block.count(1) == len(block) for block in memory)
        assert sum(event.name == "hccl:all_reduce" for event in profile.events()) == 600
