"""Two of Ray's actors, which average each gradient with `ray.util.collective`."""

import ray
import workload
from ray.util import collective


@ray.remote(num_cpus=1)
class Worker:
    def train(self, rank: int) -> None:
        collective.init_collective_group(workload.RANKS, rank, "gloo", "workers")
        model, report = workload.Model(), workload.Report()
        optimizer = workload.optimizer_for(model)
        for words in workload.batches(rank):
            optimizer.zero_grad()
            (loss := model(words)).backward()
            for parameter in model.parameters():
                collective.allreduce(parameter.grad.div_(workload.RANKS), "workers")
            optimizer.step()
            report.add_step(loss)
        report.write(rank)


ray.init(num_cpus=workload.RANKS, include_dashboard=False, object_store_memory=100 << 20)
workers = [Worker.remote() for _ in range(workload.RANKS)]
ray.get([worker.train.remote(rank) for rank, worker in enumerate(workers)])
ray.shutdown()
