"""The calls that bypass PyTorch's dispatcher, and memory that is used where it lies."""

import gc
import signal
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from hccl.torch import BackendError, _call, _memory
from hccl.torch._joining import membership_of
from hccl.torch._watcher import watcher
from ranks import FORK

from .groups import needs_torch, on_ranks, run_group, same

pytestmark = needs_torch(2, 16)


def bypassed(group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device("cpu"))._shortcuts.bypassed


def is_shareable(tensor):
    with open("/proc/self/maps") as maps:
        heaps = [line.split()[0].split("-") for line in maps if "hccl-heap" in line]
    return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in heaps)


@on_ranks(2)
def test_common_calls_bypass_the_dispatcher(rank):
    for async_op in (False, True):
        data = [torch.full((2,), rank + 1.0) for _ in range(5)]
        outs = [torch.empty(4), torch.empty(1), torch.empty(2)]
        before = bypassed()
        works = [
            dist.all_reduce(data[0], dist.ReduceOp.PRODUCT, async_op=async_op),
            dist.broadcast(data[1], 1, async_op=async_op),
            dist.all_gather_single(outs[0], data[2], async_op=async_op),
            dist.reduce_scatter_single(outs[1], data[3], async_op=async_op),
            dist.all_to_all_single(outs[2], data[4], async_op=async_op),
        ]
        assert bypassed() == before + 5
        results = [*data[:2], *outs]
        if async_op:
            for work, result in zip(works, results, strict=True):
                assert work.get_future().wait()[0] is result
        assert [it.tolist() for it in results] == [[2, 2], [2, 2], [1, 1, 2, 2], [3], [1, 2]]


@on_ranks(2)
def test_whatever_watches_the_dispatcher_sees_every_call(rank):
    seen, data = [], torch.ones(1)

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), named=None):
            seen.append(operator.name())
            return operator(*arguments, **named or {})

    with Watching():
        dist.all_reduce(data)
    assert "c10d::allreduce_" in seen
    with torch.profiler.profile() as profile:
        dist.all_reduce(data)
    assert {"c10d::allreduce_", "hccl:all_reduce"} <= {it.name for it in profile.events()}
    dist.group.WORLD.register_pre_hook(1, lambda call: seen.append(call.name.name))
    dist.all_reduce(data)
    assert seen[-1] == "ALLREDUCE"
    assert (data.item(), bypassed()) == (8, 0)
    torch._C._distributed_c10d.NanCheckHook.attach(checked := dist.new_group())
    with pytest.raises(RuntimeError, match="NaN"):
        dist.all_reduce(torch.tensor([torch.nan]), group=checked)


@on_ranks(2)
def test_a_groups_other_forms_of_call_still_work(rank):
    group, data = dist.new_group(), torch.tensor([rank + 1])
    group.allreduce(data, dist.ReduceOp.MAX).wait()
    group.allreduce([data], dist.ReduceOp.SUM).wait()
    group.allreduce([data], opts=dist.AllreduceOptions()).wait()
    (blocking := dist.BroadcastOptions()).asyncOp = False
    assert group.broadcast([data], blocking).wait()
    assert data.item() == 8
    with pytest.raises(BackendError, match="count"):
        dist.all_reduce(torch.ones(1 + rank), group=group)
    # Its store may hold a port.
    gc.disable()
    alive = weakref.ref(group := dist.new_group())
    dist.all_reduce(data, group=group)
    dist.destroy_process_group(group)
    del group
    assert alive() is None


@on_ranks(3)
def test_lists_are_used_where_they_lie(rank):
    _call.read_joined = _call.Call.write_joined = None
    for count in (3, 300_000):
        # In no order of address, and with one that needs a copy of its own.
        def parts(values, count=count):
            made = [torch.full((count,), value) for value in values[::-1]][::-1]
            made[rank] = torch.full((count, 2), values[rank])[:, 0]
            return made

        def firsts(tensors):
            assert all(it.min() == it.max() for it in tensors)
            return [it[0].item() for it in tensors]

        own, mine = torch.full((count,), rank), [10 * rank + to for to in range(3)]
        dist.all_gather(outs := parts([-1] * 3), own)
        assert firsts(outs) == [0, 1, 2]
        dist.all_to_all(outs, parts(mine), async_op=True).wait()
        assert firsts(outs) == [rank, 10 + rank, 20 + rank]
        dist.gather(own, outs if rank == 2 else None, 2)
        assert rank != 2 or firsts(outs) == [0, 1, 2]
        dist.scatter(own, parts(mine) if rank == 1 else None, 1)
        assert firsts([own]) == [10 + rank]
        dist.reduce_scatter(own, parts(mine))
        assert firsts([own]) == [30 + 3 * rank]
        dist.reduce_scatter(own, [torch.full((count, 2), value)[:, 0] for value in mine])
        assert firsts([own]) == [30 + 3 * rank]


@on_ranks(2)
def test_a_list_is_not_taken_for_a_tensor_of_as_many_elements(rank):
    whole = torch.zeros(24)
    parts = [whole[:4], whole[8:12]] if rank == 0 else None
    dist.gather_single(torch.ones(8), torch.empty(16), 0)
    dist.gather(torch.full((8,), rank + 1.0)[:4], parts, 0)
    assert rank == 1 or whole.tolist() == [1] * 4 + [0] * 4 + [2] * 4 + [0] * 12


@on_ranks(2)
def test_sparse_sums_go_on_in_the_background(rank):
    def sparse(value):
        return torch.tensor([value * rank, 0, value]).to_sparse()

    if rank == 1:
        dist.recv(torch.empty(1), 0)
    tensors = [sparse(1.0), torch.ones(1), sparse(2.0), sparse(3.0)]
    works = [dist.all_reduce(it, async_op=True) for it in tensors[:3]]
    if rank == 0:
        assert not works[0].is_completed()
        dist.send(torch.empty(1), 1)
        same(works[2].get_future().wait()[0].to_dense(), torch.tensor([2.0, 0, 4]))
    dist.all_reduce(tensors[3])
    assert all(work.wait() for work in works)
    assert [it.to_dense().tolist() for it in tensors] == [[1, 0, 2], [2], [2, 0, 4], [3, 0, 6]]
    work = dist.all_reduce(torch.ones(1 + rank).to_sparse(), async_op=True)
    with pytest.raises(BackendError, match="another shape"):
        work.wait()
    # Its peer needs this rank's entries, though nothing here waits.
    work = dist.all_reduce(last := sparse(4.0), async_op=True)
    if rank == 1:
        assert work.wait()
        assert last.to_dense().tolist() == [4, 0, 8]


@on_ranks(2)
def test_many_sparse_sums_may_wait_for_a_late_rank(rank):
    if rank == 1:
        dist.recv(torch.empty(1), 0)
    tensors = [torch.tensor([0.0, index]).to_sparse() for index in range(400)]
    with watcher._running:  # All their counts arrive before any is looked at.
        works = [dist.all_reduce(it, async_op=True) for it in tensors]
        if rank == 0:
            membership_of(None).world.send(torch.empty(1), 1)
        membership_of(None).world.barrier()
    assert all(work.wait() for work in works)
    assert [it.to_dense()[1].item() for it in tensors] == list(range(0, 800, 2))


def test_closing_does_not_wait_for_an_interrupted_sparse_sum():
    closed = FORK.Event()

    def body(rank):
        if rank == 0:
            work = dist.all_reduce(torch.ones(1).to_sparse(), async_op=True)
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            with pytest.raises(KeyboardInterrupt):
                work.wait()
            dist.destroy_process_group()
            closed.set()
        closed.wait()

    run_group(2, body)


@pytest.mark.skipif(torch.accelerator.device_count() > 0, reason="DDP is then left as it is")
def test_ddp_and_fsdp_get_shareable_memory(monkeypatch):
    monkeypatch.delenv("DDP_DISABLE_COMM_MEM", raising=False)

    def body(rank):
        model = DistributedDataParallel(torch.nn.Linear(2, 1), gradient_as_bucket_view=True)
        model(torch.full((1, 2), 2.0 * rank)).backward()
        same(model.module.weight.grad, torch.ones(1, 2))
        assert is_shareable(model.module.weight.grad)

        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        model = fully_shard(torch.nn.Linear(2, 2), mesh=mesh)
        model.set_allocate_memory_from_process_group_for_comm(True)
        made = []
        for _ in range(4):
            model.zero_grad()
            model(torch.full((1, 2), 2.0 * rank)).sum().backward()
            same(model.weight.grad.to_local(), torch.ones(1, 2))
            assert is_shareable(model.weight.grad.to_local())
            made.append({id(block) for _, block in _memory._kept})
        assert made[2] & made[3], "the blocks are used again"

    run_group(2, body)
