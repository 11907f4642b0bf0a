"""The model, the data and the report of every program here."""

import itertools
import json
import os
import time
from pathlib import Path

import torch
from torch import Tensor, nn

RANKS, STEPS, BATCH, LENGTH = 2, 60, 4, 32
WORDS, WIDTH, LAYERS, HEADS = 1024, 256, 2, 4
RATE = 0.001


class Model(nn.Module):
    """A language model of 2.1 million parameters, which returns its loss."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True)
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.TransformerEncoder(layer, LAYERS)
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, words: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH - 1)
        scores = self.head(self.layers(self.embedding(words[:, :-1]), mask))
        return nn.functional.cross_entropy(scores.flatten(0, 1), words[:, 1:].flatten())


def optimizer_for(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)


def sentences() -> Tensor:
    """Those of all ranks. Each counts up from some word."""
    generator = torch.Generator().manual_seed(0)
    starts = torch.randint(WORDS, (RANKS * STEPS * BATCH, 1), generator=generator)
    return (starts + torch.arange(LENGTH)) % WORDS


def batches(rank: int) -> tuple[Tensor, ...]:
    return sentences()[rank::RANKS].split(BATCH)


class Report:
    def __init__(self) -> None:
        self._losses: list[float] = []
        self._ends: list[float] = []

    def add_step(self, loss: Tensor | float) -> None:
        self._losses.append(loss.item() if isinstance(loss, Tensor) else loss)
        self._ends.append(time.perf_counter())

    def write(self, rank: int) -> None:
        """While the process group still exists, so that its threads show who serves it."""
        threads = set()
        for task in Path("/proc/self/task").iterdir():
            try:
                threads.add((task / "comm").read_text().strip())
            except OSError:  # It has just ended.
                continue
        seconds = [end - start for start, end in itertools.pairwise(self._ends)]
        report = {"losses": self._losses, "seconds": seconds, "threads": sorted(threads)}
        Path(os.environ["REPORTS"], f"rank-{rank}.json").write_text(json.dumps(report))
