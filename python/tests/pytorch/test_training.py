"""PyTorch's kinds of parallelism, each against the same run on Gloo."""

import pytest
import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from .groups import needs_torch, run_group, same

STEPS = 4


def compare(size, body):
    ours, gloos = (run_group(size, body, backend) for backend in ("hccl", "gloo"))
    assert all(ours)
    torch.testing.assert_close(ours, gloos)


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 200), nn.Tanh(), nn.Linear(200, 200), nn.Linear(200, 6))


def batch(seed, step):
    return torch.randn(8, 6, generator=torch.Generator().manual_seed(100 * seed + step))


def weights(model):
    whole = [it.full_tensor() if isinstance(it, DTensor) else it for it in model.parameters()]
    return [tensor.detach().clone() for tensor in whole]


def train(model, seed, steps=STEPS, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        model(batch(seed, step)).square().mean().backward()
        optimizer.step()
    return weights(model)


def sharded(model, mesh):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def test_ddp():
    def body(rank):
        def replicated(**options):
            return DistributedDataParallel(network(rank), **options)

        results = [train(replicated(bucket_cap_mb=0.001, gradient_as_bucket_view=True), rank)]
        model = replicated(find_unused_parameters=True)
        with model.join():
            train(model, rank, steps=2 + rank)
        results.append(weights(model))

        model = replicated()
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
        results.append(train(model, rank, optimizer=optimizer))

        torch.manual_seed(0)
        model = DistributedDataParallel(nn.Embedding(10, 3, sparse=True))
        model(torch.tensor([rank, 5])).square().sum().backward()
        return [*results, model.module.weight.grad.to_dense()]

    compare(3, body)


def test_ddp_with_hooks():
    def body(rank):
        halving, low_rank = (DistributedDataParallel(network()) for _ in range(2))
        halving.register_comm_hook(None, default_hooks.fp16_compress_hook)
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        low_rank.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return [train(halving, rank), train(low_rank, rank)]

    compare(2, body)


@pytest.mark.parametrize("shape", [(3,), (2, 2)], ids=["sharded", "hybrid"])
def test_fsdp2(shape):
    def body(rank):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
        return train(sharded(network(), mesh), rank)

    compare(torch.Size(shape).numel(), body)


def test_tensor_parallelism():
    def body(rank):
        mesh = init_device_mesh("cpu", (2,))
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        results = train(parallelize_module(network(), mesh, plan), 0)
        partial = DTensor.from_local(batch(rank, 0)[:7], mesh, [Partial()])
        for tensor in (partial, distribute_tensor(batch(rank, 0)[:7], mesh, [Shard(0)])):
            for placement in (Shard(0), Shard(1), Replicate()):
                results.append(tensor.redistribute(mesh, [placement]).to_local().clone())
        return results

    compare(2, body)


@pytest.mark.parametrize("schedule", [pipelining.ScheduleGPipe, pipelining.Schedule1F1B])
def test_pipelining(schedule):
    def body(rank):
        model = network()
        part = [model[:2], model[2], model[3]][rank]
        stage = pipelining.PipelineStage(part, rank, 3, torch.device("cpu"))
        pipeline, optimizer = (
            schedule(stage, 4, nn.MSELoss()),
            torch.optim.SGD(part.parameters(), 0.1),
        )
        for step in range(STEPS):
            optimizer.zero_grad()
            inputs = [batch(0, step)] if rank == 0 else []
            pipeline.step(*inputs, target=batch(1, step) if rank == 2 else None)
            optimizer.step()
        return weights(part)

    compare(3, body)


@pytest.mark.parametrize("waits", [True, pytest.param(False, marks=needs_torch(2, 14))])
def test_checkpoints(waits, tmp_path):
    def body(rank):
        mesh, folder = init_device_mesh("cpu", (2,)), tmp_path / dist.get_backend()
        saved, loaded = sharded(network(), mesh), sharded(network(1), mesh)
        trained = train(saved, rank)
        if waits:
            checkpoint.save(saved.state_dict(), checkpoint_id=folder)
        else:
            checkpoint.async_save(saved.state_dict(), checkpoint_id=folder).result()
        checkpoint.load(loaded.state_dict(), checkpoint_id=folder)
        same(weights(loaded), trained)
        return trained

    compare(2, body)


def test_compiled_functional_collectives(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def body(rank):
        def collectives(x):
            group = dist.group.WORLD
            total = functional.all_reduce(x, "sum", group)
            whole = functional.all_gather_tensor(x, 0, group)
            part = functional.reduce_scatter_tensor(whole, "max", 0, group)
            exchanged = functional.all_to_all_single(x, [4, 4], [4, 4], group)
            return [total @ part.t(), whole, exchanged]

        runs = [collectives]
        runs += [
            torch.compile(collectives, backend=it, fullgraph=True)
            for it in ("aot_eager", "inductor")
        ]
        return [[tensor.clone() for tensor in run(batch(rank, 0))] for run in runs]

    compare(2, body)
