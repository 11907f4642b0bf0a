"""Ray Train's `TorchTrainer`."""

import os

import ray
import ray.train.torch
import workload


def train() -> None:
    rank, report = ray.train.get_context().get_world_rank(), workload.Report()
    model = ray.train.torch.prepare_model(workload.Model())
    optimizer = workload.optimizer_for(model)
    for words in workload.batches(rank):
        optimizer.zero_grad()
        (loss := model(words)).backward()
        optimizer.step()
        report.add_step(loss)
    report.write(rank)


ray.init(num_cpus=workload.RANKS + 1, include_dashboard=False, object_store_memory=100 << 20)
ray.train.torch.TorchTrainer(
    train,
    scaling_config=ray.train.ScalingConfig(num_workers=workload.RANKS),
    run_config=ray.train.RunConfig(storage_path=os.getcwd()),
).fit()
ray.shutdown()
