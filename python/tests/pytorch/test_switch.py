"""`HCCL_REPLACE_GLOO` and `replace_gloo`."""

import gc
import importlib.metadata
import json
import os
import subprocess
import sys
import types
from datetime import timedelta

import pytest
import torch
import torch._dynamo  # DDP needs it, and each forked rank would take seconds to import it.
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import hccl.torch
from hccl.torch import BackendError
from hccl.torch._joining import membership_of
from hccl.torch._version import TORCH_VERSION
from ranks import DEADLINE, die, output_of, run_ranks

from .groups import needs_torch, same

pytestmark = needs_torch(2, 14)

CPU = torch.device("cpu")
LINE = f"hccl: hccl-rs {hccl.__version__} serves this program's Gloo groups\n"


@pytest.fixture
def switched(tmp_path):
    """Runs a function of the rank and of a store that the ranks share."""

    def run(size, body, **options):
        def rank_body(rank):
            hccl.torch.replace_gloo()
            return body(rank, dist.FileStore(str(tmp_path / "store"), -1))

        return run_ranks(size, rank_body, **options)

    return run


def is_ours(group):
    """AVG of integers is something that Gloo refuses."""
    dist.all_reduce(mean := torch.tensor([4]), dist.ReduceOp.AVG, group)
    backend = group._get_backend(CPU)
    backend = getattr(backend, "wrapped_pg", backend)
    return mean == 4 and membership_of(group) and isinstance(backend, dist.ProcessGroupGloo)


def trains(group):
    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False), process_group=group)
    model(torch.tensor([2.0 * group.rank()])).backward()
    same(model.module.weight.grad, torch.tensor([[group.size() - 1.0]]))
    return model


def test_every_way_to_a_gloo_group_leads_to_ours(switched, capfd):
    def body(rank, store):
        for number, name in enumerate(["gloo", None, "cpu:gloo", "cpu:gloo,cuda:fake", "fake"]):
            own = dist.PrefixStore(str(number), store)
            dist.init_process_group(name, store=own, rank=rank, world_size=2)
            assert dist.get_backend() == (name or "undefined")
            groups = [dist.new_group(backend="gloo", pg_options=types.SimpleNamespace())]
            groups += [dist.group.WORLD] * (name != "fake")
            if name == "gloo":
                mesh = dist.init_device_mesh("cpu", (2, 1))
                groups += [*mesh.get_all_groups(), dist.new_group(backend="cpu:gloo,cuda:gloo")]
                assert trains(dist.group.WORLD)._get_ddp_logging_data()["backend_name"] == "gloo"
            if name == "gloo" and TORCH_VERSION >= (2, 16):
                groups.append(dist.split_group(split_ranks=[[0, 1]]))
                entries = json.loads(torch._C._distributed_c10d._dump_fr_trace_json())["entries"]
                assert entries[-1]["profiling_name"].startswith("gloo:")
            if name == "cpu:gloo,cuda:fake":
                assert dist.group.WORLD._get_backend(torch.device("cuda")).name() == "fake"
            for group in groups:
                assert is_ours(group)
                assert group.name() == "gloo" or "fake" in dist.get_backend(group)
                trains(group)
                dist.monitored_barrier(group)
            dist.destroy_process_group()

        dist.set_debug_level(dist.DebugLevel.DETAIL)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        assert is_ours(dist.group.WORLD)
        dist.destroy_process_group()

    switched(2, body)
    assert capfd.readouterr().err.count(LINE) == 1


def test_a_backend_made_directly_takes_gloos_forms(switched):
    def body(rank, store):
        from torch._C._distributed_c10d import ProcessGroupGloo

        assert early.Gloo is ProcessGroupGloo is dist.ProcessGroupGloo
        options = ProcessGroupGloo._Options()
        options._timeout, options._threads = timedelta(seconds=77), 4
        options._devices = [ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        gloo = ProcessGroupGloo(dist.PrefixStore("a", store), rank, 2, options)
        gloo.options.group_name = "mine"
        assert (gloo.options._timeout.seconds, gloo.options.group_name) == (77, "mine")
        assert (gloo.name(), gloo.rank(), gloo.size()) == ("gloo", rank, 2)

        tensor, parts = torch.tensor([rank + 1.0]), [torch.zeros(1), torch.zeros(1)]
        gloo.allgather(parts, tensor).wait()
        same(torch.cat(parts), torch.tensor([1.0, 2]))
        gloo.allreduce(tensor, dist.ReduceOp.MAX).wait()
        assert gloo.allreduce([tensor]).get_future().wait() == [4]
        gloo.broadcast(tensor.add_(rank), root=1).wait()
        blocking = dist.AllreduceOptions()
        blocking.asyncOp = False
        gloo.allreduce([tensor], blocking).wait()
        assert tensor == 10
        (gloo.send([tensor], dstRank=1, tag=0) if rank == 0 else gloo.recv(parts[:1], 0, 0)).wait()
        assert parts[0] == (10 if rank else 1)
        gloo.monitored_barrier()
        gloo.barrier().wait()
        assert gloo.get_error().name == "SUCCESS"
        with pytest.raises(BackendError, match="the count is"):
            gloo.allreduce(torch.ones(1 + rank)).wait()
        assert gloo.get_error().name == "COMM_ERROR"

        # As torchft does.
        group = dist.ProcessGroup(store, rank, 2)
        group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        gloo = ProcessGroupGloo(dist.PrefixStore("b", store), rank, 2, timeout=timedelta(minutes=1))
        group._register_backend(CPU, dist.ProcessGroup.BackendType.GLOO, gloo)
        membership = gloo._membership
        del gloo
        gc.collect()
        trains(group)
        assert membership.closer is None
        del group
        gc.collect()
        membership.closer.join()

        alone = dist.ProcessGroup(store, 0, 1)
        ProcessGroupGloo(dist.HashStore(), 0, 1).serve(alone)
        assert is_ours(alone.merge_remote_group(dist.PrefixStore("c", store), 2, group_name="two"))

        waiting = ProcessGroupGloo(store, rank, 2, enable_reconfigure=True)
        assert isinstance(waiting, ProcessGroupGloo)
        assert waiting.supports_reconfigure
        assert not isinstance(store, ProcessGroupGloo)

    early = sys.modules["imported_early"] = types.ModuleType("imported_early")
    early.Gloo = dist.ProcessGroupGloo
    try:
        switched(2, body)
    finally:
        del sys.modules["imported_early"]


@pytest.mark.parametrize("link", ["shm", "tcp"])
def test_a_receive_may_be_larger_than_its_send(switched, link):
    def body(rank, store):
        os.environ["HCCL_LINK"] = link
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        sizes = [(0, 1), (3, 5), (3, 300_000), (70_001, 300_000), (299_999, 300_000), (5, 5)]
        for sent, room in sizes:
            for source, stride, first in [(0, 1, 0), (0, 1, 1), (None, 1, 0), (0, 2, 1)]:
                data, out = torch.arange(float(sent)), torch.full((room * stride,), -1.0)[::stride]

                def start(data=data, out=out, source=source):
                    return dist.irecv(out, source) if rank else dist.isend(data, 1)

                work = start() if rank == first else None
                dist.barrier()
                (work or start()).wait()
                if rank == 1:
                    same(out, torch.cat([data, torch.full((room - sent,), -1.0)]))

        for backend, out, fault in [
            ("gloo", torch.ones(3), "the count"),
            ("gloo", torch.ones(8, dtype=torch.int32), "the data type"),
            ("hccl", torch.ones(8), "the count"),
        ]:
            group = dist.new_group(backend=backend)
            if rank == 0:
                dist.send(torch.ones(4), 1, group)
            else:
                with pytest.raises(BackendError, match=fault):
                    dist.recv(out, 0, group)
            dist.barrier()
        dist.destroy_process_group()

    switched(2, body)


def test_gloos_interfaces_count_unless_ours_are_set(switched):
    """One server needs no interface, so this looks at what the links are told."""

    def variables(**device):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(**device)] if device else []
        gloo = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, options)
        return gloo._membership.settings.link_variables

    def body(rank, store):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo,absent"
        assert variables() == {}
        assert variables(hostname="127.0.0.1") == {"HCCL_IF_IP": "127.0.0.1"}
        assert variables(interface="lo") == {"HCCL_IF_IP": "", "HCCL_SOCKET_IFNAME": "=lo"}
        del os.environ["HCCL_SOCKET_IFNAME"]
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        whole_names = {"HCCL_SOCKET_IFNAME": "=lo,absent"}
        assert variables() == membership_of(None).settings.link_variables == whole_names

    switched(1, body)


def test_the_profiler_has_gloos_records(switched):
    def body(rank, store):
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            dist.all_gather_single(torch.ones(4, 3), torch.ones(2, 3))
            work = dist.all_reduce(torch.ones(5), async_op=True)
        work.wait()
        events = [it for it in profile.function_events if it.name.startswith("gloo:")]
        assert [(it.name, it.is_async, it.input_shapes) for it in events] == [
            ("gloo:all_gather", True, [[2, 3]]),
            ("gloo:all_reduce", True, [[5]]),
        ]

    switched(2, body)


def test_a_dead_rank_is_named_and_the_rest_stay_gloos(switched):
    def body(rank, store):
        dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
        dist.barrier()
        if rank == 2:
            die()
        with pytest.raises(BackendError, match="rank 2 has exited"):
            dist.barrier()
        group = dist.shrink_group([2], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
        assert is_ours(group)
        trains(group)

    switched(3, body, may_die=[2])


def test_it_refuses_to_leave_a_group_to_gloo():
    def body(_):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        with pytest.raises(BackendError, match="call replace_gloo before"):
            hccl.torch.replace_gloo()
        os.environ["HCCL_REPLACE_GLOO"] = "yes"
        with pytest.raises(BackendError, match="set it to 0 or 1"):
            hccl.torch._follow_variable()
        hccl.torch._TORCH_VERSION = (2, 13)
        with pytest.raises(BackendError, match=r"needs PyTorch 2\.1. or later"):
            hccl.torch.replace_gloo()

    run_ranks(1, body)


def test_the_variable_needs_no_import():
    script = """if True:
        import torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        assert dist.get_backend() == "gloo" and dist.is_backend_available("hccl")
    """
    switch = os.environ | {"HCCL_REPLACE_GLOO": "1"}
    assert output_of(sys.executable, "-c", script, env=switch) == LINE


@pytest.mark.parametrize("setting", [{}, {"HCCL_REPLACE_GLOO": "0"}, {"HCCL_REPLACE_GLOO": ""}])
def test_without_the_variable_pytorch_loads_one_small_module(setting):
    (entry,) = importlib.metadata.entry_points(group="torch.backends", name="hccl")
    script = f"""if True:
        import os, sys
        before = set(sys.modules)
        __import__({entry.module!r}).{entry.attr}()
        print(*set(sys.modules) - before)
    """
    command, variables = [sys.executable, "-c", script], os.environ | setting
    loaded = subprocess.check_output(command, env=variables, text=True, timeout=DEADLINE)
    assert loaded == "_hccl_autoload\n"
