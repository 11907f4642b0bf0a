"""Two replicas under a `torchft.Manager`, with its `ProcessGroupGloo`."""

import torch
import torch.distributed as dist
import torchft
import workload
from torchft.coordination import LighthouseServer


def train(replica: int, lighthouse: str) -> None:
    model, report = workload.Model(), workload.Report()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(),
        load_state_dict=model.load_state_dict,
        state_dict=model.state_dict,
        min_replica_size=workload.RANKS,
        replica_id=str(replica),
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        init_sync=False,
    )
    replicated = torchft.DistributedDataParallel(manager, model)
    optimizer = torchft.Optimizer(manager, workload.optimizer_for(model))
    for words in workload.batches(replica):
        optimizer.zero_grad()
        (loss := replicated(words)).backward()
        optimizer.step()
        report.add_step(loss)
    assert manager.current_step() == workload.STEPS
    report.write(replica)
    manager.shutdown()


if __name__ == "__main__":
    server = LighthouseServer("127.0.0.1:0", workload.RANKS)
    torch.multiprocessing.spawn(train, (server.address(),), workload.RANKS)
    server.shutdown()
