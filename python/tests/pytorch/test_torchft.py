"""`hccl.torch.torchft`.

`torchft` is not among the tests' dependencies. Without it, a stand-in takes its base class's place,
and the test that needs its manager does not exist.
"""

import importlib.util
import os
import sys
import threading
import time
import types
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from hccl.torch import BackendError
from ranks import FORK, die, run_ranks

from .groups import free_port

IS_INSTALLED = importlib.util.find_spec("torchft") is not None
TIMEOUT = timedelta(seconds=60)


class Wrapper:
    """What `torchft.process_group.ProcessGroupWrapper` does with a subclass."""

    def __init__(self, timeout):
        self._timeout, self._pg, self._global_ranks = timeout, None, None

    def configure(self, address, replica, rank, size, quorum):
        self.abort()
        port, prefix = address.split(":")[1].split("/")
        store = dist.PrefixStore(prefix, dist.TCPStore("127.0.0.1", int(port)))
        self._quorum_id = quorum
        self._pg = self._create_pg(store, rank, size)

    def abort(self):
        if self._pg is not None:
            self._pg.abort()
        self._pg = None

    def shutdown(self):
        self._pg = None

    def allreduce(self, tensors, opts):
        return self._pg.allreduce(tensors, opts)


def new_group():
    if not IS_INSTALLED:
        sys.modules["torchft.process_group"] = types.SimpleNamespace(ProcessGroupWrapper=Wrapper)
    from hccl.torch.torchft import ProcessGroupHccl

    return ProcessGroupHccl(TIMEOUT)


def resources():
    return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]


def test_a_group_joins_again_and_again():
    port, meeting = free_port(), FORK.Barrier(3)

    def body(rank):
        _store = dist.TCPStore("127.0.0.1", port, is_master=rank == 0, wait_for_workers=False)
        group = new_group()

        def configure(quorum, ranks):
            meeting.wait()
            if rank in ranks:
                group.configure(
                    f"127.0.0.1:{port}/{quorum}", "", ranks.index(rank), len(ranks), quorum
                )
                data = torch.tensor([rank])
                group.allreduce([data], dist.AllreduceOptions()).get_future().wait()
                assert data == sum(ranks)

        configure(0, [0, 1, 2])
        meeting.wait()
        if rank == 0:
            work = group.allreduce([torch.ones(1)], dist.AllreduceOptions())
            (aborting := threading.Timer(0.05, group.abort)).start()
            with pytest.raises(BackendError, match="rank 0 aborted"):
                work.wait()
            aborting.join()
        configure(1, [2, 0])
        configure(2, [0, 1, 2])
        first = resources()
        for quorum in range(3, 15):
            configure(quorum, [1, 2, 0])
        meeting.wait()
        group.shutdown()
        while any(now > then for now, then in zip(resources(), first, strict=True)):
            time.sleep(0.01)
        assert not dist.is_initialized()
        meeting.wait()

    run_ranks(3, body)


if IS_INSTALLED:

    def test_a_manager_heals_a_replica(monkeypatch):
        """Rank 0 is the lighthouse. Replica 3 is killed, and 4 then takes its place."""
        import torchft
        from torchft.coordination import LighthouseServer

        monkeypatch.setattr("socket.gethostname", lambda: "127.0.0.1")
        port, listening, alone, over = free_port(), FORK.Event(), FORK.Event(), FORK.Barrier(4)

        def train(rank):
            torch.manual_seed(rank)
            net = torch.nn.Linear(4, 1)
            store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            manager = torchft.Manager(
                pg=new_group(),
                load_state_dict=net.load_state_dict,
                state_dict=net.state_dict,
                min_replica_size=2,
                replica_id=str(rank),
                rank=0,
                world_size=1,
                store_addr="127.0.0.1",
                store_port=store.port,
                lighthouse_addr=f"http://127.0.0.1:{port}",
                hostname="127.0.0.1",
            )
            optimizer = torchft.Optimizer(manager, torch.optim.SGD(net.parameters(), lr=0.01))
            sizes = [0]
            while True:
                optimizer.zero_grad()
                loss = net(torch.randn(4)).square().sum()
                if rank == 3 and manager.num_participants() == 3 and sizes.count(3) == 3:
                    die()
                loss.backward()
                for parameter in net.parameters():
                    manager.allreduce(parameter.grad).wait()
                # Whether the replacement has taken part in this step.
                manager.allreduce(is_back := torch.tensor([float(rank == 4)])).wait()
                step = manager.current_step()
                optimizer.step()
                if manager.current_step() > step:
                    sizes.append(manager.num_participants())
                    if sizes[-2:] == [3, 2]:
                        alone.set()
                    if is_back:
                        over.wait()
                        manager.shutdown(wait=False)
                        return manager.current_step(), net.weight.tolist()

        def body(rank):
            if rank == 0:
                lighthouse = LighthouseServer(
                    f"127.0.0.1:{port}", 2, 100, heartbeat_timeout_ms=1000
                )
                listening.set()
                over.wait()
                return lighthouse.shutdown()
            (alone if rank == 4 else listening).wait()
            return train(rank)

        _, first, second, killed, replacement = run_ranks(5, body, may_die=[3])
        assert killed is None
        assert first == second == replacement
