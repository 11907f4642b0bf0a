"""DeepSpeed's ZeRO stage 2 on CPUs."""

import deepspeed
import torch
import workload

model, report = workload.Model(), workload.Report()
bucket = 5_000_000
config = {
    "train_micro_batch_size_per_gpu": workload.BATCH,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": bucket},
}
engine, *_ = deepspeed.initialize(
    model=model, optimizer=workload.optimizer_for(model), config=config
)
for words in workload.batches(engine.global_rank):
    engine.backward(loss := engine(words))
    engine.step()
    report.add_step(loss)
report.write(engine.global_rank)
torch.distributed.destroy_process_group()
