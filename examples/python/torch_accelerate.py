"""Fits a line with Accelerate. Start it with `torchrun --nproc-per-node 2 torch_accelerate.py`."""

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

# On CPUs Accelerate would pick Gloo, but it uses a process group that already exists.
dist.init_process_group("hccl")
accelerator = Accelerator(cpu=True)

x = torch.linspace(-1, 1, 64).unsqueeze(1)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
loader = DataLoader(TensorDataset(x, 3 * x + 1), batch_size=8, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for _ in range(20):
    for inputs, targets in loader:
        optimizer.zero_grad()
        accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
        optimizer.step()

slopes = accelerator.gather(accelerator.unwrap_model(model).weight.detach()[0])
accelerator.print(f"slopes on {dist.get_backend()}:", *(f"{slope:.2f}" for slope in slopes))
accelerator.end_training()
