"""A training loop under Accelerate."""

import workload
from accelerate import Accelerator
from torch.utils.data import DataLoader

accelerator, model, report = Accelerator(cpu=True), workload.Model(), workload.Report()
loader = DataLoader(workload.sentences(), workload.BATCH)
model, optimizer, loader = accelerator.prepare(model, workload.optimizer_for(model), loader)
for words in loader:
    optimizer.zero_grad()
    accelerator.backward(loss := model(words))
    optimizer.step()
    report.add_step(accelerator.gather(loss.detach()).mean())
report.write(accelerator.process_index)
accelerator.end_training()
