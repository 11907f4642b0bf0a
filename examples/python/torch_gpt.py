"""Trains a small GPT to count, and times its steps.

Start it with `torchrun --nproc-per-node 2 torch_gpt.py`. The backend's name is all that differs
between backends.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

VOCABULARY = 2048
HEADS = 4


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x.add(self.merge(heads.transpose(1, 2).flatten(2)))
        return x.add(self.feed_forward(x))


class GPT(nn.Module):
    def __init__(self, layers: int, width: int, tokens: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.zeros(tokens, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.blocks(self.embed(tokens) + self.positions))
        return logits


def distribute(model: GPT, how: str) -> nn.Module:
    if how == "ddp":
        return DistributedDataParallel(model)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def train(model: nn.Module, steps: int, tokens: int) -> list[tuple[float, float]]:
    """Returns each step's loss and seconds."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    text = (torch.arange(tokens + 1) + tokens * dist.get_rank()).unsqueeze(0) % VOCABULARY
    history = []
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(text[:, :-1])[0], text[0, 1:])
        torch.autograd.backward(loss)
        optimizer.step()
        history.append((loss.item(), time.perf_counter() - start))
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="hccl")
    parser.add_argument("--parallel", choices=("ddp", "fsdp2"), default="ddp")
    for name, default in (("layers", 4), ("width", 256), ("tokens", 64), ("steps", 40)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    dist.init_process_group(options.backend)
    torch.manual_seed(0)
    model = distribute(GPT(options.layers, options.width, options.tokens), options.parallel)
    losses, seconds = zip(*train(model, options.steps, options.tokens), strict=True)
    if dist.get_rank() == 0:
        step = 1000 * statistics.median(seconds)
        print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f}, median step {step:.1f} ms")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
