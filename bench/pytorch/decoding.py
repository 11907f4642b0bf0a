"""The example's GPT, split among the ranks as in Megatron-LM, making one token at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch_gpt import GPT, HEADS

from .turns import RANK, RANKS

Sum = Callable[[Tensor], Tensor]


def _own(whole: Tensor, dimension: int) -> Tensor:
    return whole.detach().tensor_split(RANKS, dimension)[RANK].contiguous()


class Shard:
    """A rank's heads and hidden units of one block, and their cache of keys and values."""

    def __init__(self, block: Any, tokens: int) -> None:
        (self.first_norm, project), merge = block.project, block.merge
        self.second_norm, up, _, down = block.feed_forward
        heads = [_own(it.unflatten(0, (3, HEADS, -1)), 1) for it in project.parameters()]
        self.project = [it.flatten(0, 2) for it in heads]
        self.merge = _own(merge.weight.unflatten(1, (HEADS, -1)), 1).flatten(1)
        self.up, self.down = [_own(it, 0) for it in up.parameters()], _own(down.weight, 1)
        self.merge_bias: Tensor = merge.bias
        self.down_bias: Tensor = down.bias
        self.heads = heads[1].shape
        self.cache = torch.zeros(2, 1, self.heads[1], tokens, self.heads[2])

    def __call__(self, x: Tensor, at: int, add_up: Sum) -> Tensor:
        projected = functional.linear(self.first_norm(x), *self.project).view(self.heads)
        self.cache[:, 0, :, at] = projected[1:]
        keys, values = self.cache[:, :, :, : at + 1]
        heads = functional.scaled_dot_product_attention(projected[:1, :, None], keys, values)
        x = x + add_up(functional.linear(heads.flatten(1), self.merge)) + self.merge_bias
        hidden = functional.gelu(functional.linear(self.second_norm(x), *self.up))
        return x + add_up(functional.linear(hidden, self.down)) + self.down_bias


def decoder(model: GPT, tokens: int, add_up: Sum) -> Callable[[], Tensor]:
    """It makes so many `tokens` greedily, and returns the last one's logits."""
    shards = [Shard(block, tokens) for block in model.blocks]

    @torch.no_grad()
    def decode() -> Tensor:
        token = torch.zeros(1, dtype=torch.long)
        for at in range(tokens):
            x = model.embed(token) + model.positions[at]
            for shard in shards:
                x = shard(x, at, add_up)
            logits: Tensor = model.head(x)
            token = logits.argmax(1)
        return logits

    return decode
