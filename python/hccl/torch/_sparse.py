"""Summing sparse tensors, such as the gradients of embeddings."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ._call import Call


def all_reduce_sparse(call: Call, tensor: Tensor, reduction: Any) -> None:
    """Gathers all ranks' entries. It always waits, since it must first learn their number."""
    if reduction.op != ReduceOp.SUM:
        raise ValueError(
            f"sparse tensors have no {reduction.op}; use SUM, or call to_dense() first"
        )
    own, world = tensor.detach().coalesce(), call.world
    indices, values = own.indices().t().contiguous(), own.values().contiguous()

    header = torch.tensor([len(values), hash((own.sparse_dim(), *own.shape))], device="cpu")
    headers = header.new_empty(world.size, 2)
    world.all_gather(header, headers)
    entries, shapes = headers.t().tolist()
    for rank, shape in enumerate(shapes):
        if shape != shapes[world.rank]:
            raise ValueError(f"rank {rank}'s sparse tensor has another shape; make them equal")

    def gather(rows: Tensor) -> Tensor:
        out = rows.new_empty(sum(entries), *rows.shape[1:])
        world.all_gather(rows, out, counts=[count * rows.shape[1:].numel() for count in entries])
        return out

    total = torch.sparse_coo_tensor(
        gather(indices).t(), gather(values), own.shape, check_invariants=True
    )
    with torch.no_grad():
        tensor.copy_(total.coalesce())
    call.outputs.append(tensor)
