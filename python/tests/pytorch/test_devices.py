"""Tensors that are not on the CPU."""

import time

import pytest
import torch
import torch.distributed as dist

import hccl.torch
from ranks import run_ranks

from . import stand_in_device as device
from .groups import needs_torch, same
from .stand_in_device import values

RANKS = 2


def late(tensor):
    """On the device, where it has the values only after all that is on the current stream."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="standin").copy_(tensor, True)


def calls(rank, put):
    """Each call, with the arguments that are tensors or lists of them."""

    def one(count=4, base=0):
        return put(torch.arange(float(count)) + 10 * rank + base)

    def several(count=4, base=0):
        return [one(count, base + 100 * it) for it in range(RANKS)]

    def rooted(tensors):
        return tensors if rank == 1 else None

    yield dist.all_reduce, [one()], {}
    yield dist.all_reduce, [one(8)[::2]], {"op": dist.ReduceOp.MAX}
    yield dist.all_reduce, [one(100_000)], {"op": dist.ReduceOp.AVG}
    yield dist.all_reduce_coalesced, [several()], {}
    yield dist.reduce, [one()], {"dst": 1}
    yield dist.broadcast, [one()], {"src": 1}
    yield dist.all_gather, [several(), one(4, 5)], {}
    yield dist.all_gather_single, [one(8), one(4, 5)], {}
    whole = one(8)
    yield dist.all_gather_single, [whole, whole[4 * rank : 4 * rank + 4]], {}
    yield dist.gather, [one(4, 5), rooted(several())], {"dst": 1}
    yield dist.scatter, [one(4, 5), rooted(several())], {"src": 1}
    yield dist.reduce_scatter, [one(4, 5), several()], {}
    yield dist.reduce_scatter_single, [one(4, 5), one(8)], {}
    yield dist.all_to_all, [several(), several(4, 5)], {}
    yield dist.all_to_all_single, [one(), one(4, 5)], {}


def flat(arguments):
    lists = [it if isinstance(it, list) else [it] for it in arguments if it is not None]
    return [tensor for tensors in lists for tensor in tensors]


def poll(work):
    while not work.is_completed():
        time.sleep(0.001)


def every_call_gives_what_it_does_on_the_cpu(rank, group, finish):
    for (call, ours, options), (_, cpus, _) in zip(
        calls(rank, late), calls(rank, torch.clone), strict=True
    ):
        before = [it._version for it in flat(ours) + flat(cpus)]
        work = call(*ours, **options, group=group, async_op=finish is not None)
        if finish is not None:
            # That call's is a future.
            (torch.Future.wait if call is dist.all_reduce_coalesced else finish)(work)
        got = [values(it).clone() for it in flat(ours)]
        call(*cpus, **options, group=group)
        same(got, flat(cpus))
        seen = [it._version > old for it, old in zip(flat(ours) + flat(cpus), before, strict=True)]
        assert seen[: len(got)] == seen[len(got) :], call


def a_future_holds_the_devices_tensors(rank):
    tensor = late(torch.ones(3))
    future = dist.all_reduce(tensor, async_op=True).get_future()
    same(future.then(lambda it: values(it.value()[0]).clone()).wait(), torch.full((3,), 2.0))
    assert future.value()[0] is tensor


def sends_and_receives(rank):
    sent, received = late(torch.full((2,), rank + 1.0)), late(torch.zeros(3))
    operations = [
        dist.P2POp(dist.irecv, received, 1 - rank),
        dist.P2POp(dist.isend, sent, 1 - rank),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    same(values(received), torch.tensor([2.0 - rank, 2.0 - rank, 0]))
    if rank == 0:
        dist.send(late(torch.full((3,), 7.0)), 1)
    else:
        assert dist.recv(received) == 0
        same(values(received), torch.full((3,), 7.0))


def a_blocking_call_follows_one_that_nobody_waits_for(rank):
    tensor = late(torch.ones(3))
    time.sleep(0.02 * rank)
    dist.all_reduce(tensor, async_op=True)
    with torch.inference_mode():
        dist.all_reduce(tensor)
    same(values(tensor), torch.full((3,), 4.0))


def a_failed_call_writes_nothing(rank):
    tensor = late(torch.ones(2 + rank))
    with pytest.raises(hccl.torch.BackendError, match="the count is"):
        dist.all_reduce(tensor, group=dist.new_group(), async_op=True).wait()
    same(values(tensor), torch.ones(2 + rank))


@needs_torch(2, 16)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_calls_go_through_the_host_in_order_with_the_current_stream(tmp_path):
    def body(rank):
        device.install()
        hccl.torch.replace_gloo()
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=RANKS)
        named = dist.new_group(backend="cpu:hccl,standin:hccl")
        default = device.module.current_stream()
        default.queue.append(lambda: pytest.fail("a call has waited for another stream"))
        with device.module.stream(device.Stream()):
            for finish in (None, lambda it: it.wait(), poll, lambda it: it.get_future().wait()):
                for group in (None, named):
                    every_call_gives_what_it_does_on_the_cpu(rank, group, finish)
            a_future_holds_the_devices_tensors(rank)
            sends_and_receives(rank)
            a_blocking_call_follows_one_that_nobody_waits_for(rank)
            a_failed_call_writes_nothing(rank)
        assert len(default.queue) == 1
        dist.destroy_process_group()

    run_ranks(RANKS, body)


def test_asking_for_cuda_without_its_feature_is_a_warning(tmp_path, monkeypatch):
    def body(rank):
        with pytest.warns(UserWarning, match="go through the host"):
            dist.init_process_group("hccl", f"file://{tmp_path}/store", rank=rank, world_size=1)
        dist.destroy_process_group()

    monkeypatch.setenv("HCCL_DEVICE", "cuda")
    run_ranks(1, body)
