"""Summing sparse tensors, such as the gradients of embeddings.

Ranks first tell each other how many entries they have, in order with the group's other calls. The
entries follow on a lane of their own, since later calls may have been queued by then.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._native import Request, call_on_lists
from ._call import Call
from ._errors import CAUGHT
from ._watcher import watcher

# Beyond the tags that PyTorch has, and the monitored barrier's.
_LANE = (1 << 32) + 1


def all_reduce_sparse(call: Call, tensor: Tensor, reduction: Any) -> None:
    if reduction.op != ReduceOp.SUM:
        raise ValueError(
            f"sparse tensors have no {reduction.op}; use SUM, or call to_dense() first"
        )
    total = _Sum(call, tensor.detach().coalesce())
    if call.waits:
        total.gather_entries()
    else:
        call.sequels.append(total.requests)
        watcher.watch(iter([total.counting]), total.gather_entries)
    call.outputs.append(tensor)
    call.copies.append((tensor, total.result))


class _Sum:
    def __init__(self, call: Call, own: Tensor) -> None:
        self._world, self._waits, self._shape = call.world, call.waits, own.shape
        # The indices and the values, a row for each entry: first this rank's, and then all.
        self._rows = [own.indices().t().contiguous(), own.values().contiguous()]
        header = torch.tensor([own._nnz(), hash((own.sparse_dim(), *own.shape))], device="cpu")
        self._headers = header.new_empty(call.world.size, 2)
        call.make(call.world.all_gather, header, self._headers)
        self.counting = call.requests[-1]
        self._requests: list[Request] = []
        self._error: Exception | None = None
        self._has_gathered = False

    def gather_entries(self) -> None:
        """The counting must be over. An error is kept for `result`."""
        try:
            self.counting.wait()
            entries, shapes = self._headers.t().tolist()
            for rank, shape in enumerate(shapes):
                if shape != shapes[self._world.rank]:
                    message = f"rank {rank}'s sparse tensor has another shape; make them equal"
                    raise ValueError(message)
            self._rows = [self._gather(rows, entries) for rows in self._rows]
        except CAUGHT as error:
            self._error = error
        except RuntimeError as error:  # PyTorch's allocator raises this.
            self._error = MemoryError(str(error))
            self._world.abort()
        except BaseException:
            self._error = ValueError("the sparse sum was interrupted, which has aborted its group")
            self._world.abort()
            raise
        finally:
            self._has_gathered = True

    def requests(self) -> Iterator[Request]:
        """Those that follow the counting, which must be over."""
        if not self._has_gathered:
            watcher.catch_up()
        yield from self._requests

    def result(self) -> Tensor:
        if self._error is not None:
            raise self._error
        indices, values = self._rows
        total = torch.sparse_coo_tensor(indices.t(), values, self._shape, check_invariants=True)
        return total.coalesce()

    def _gather(self, rows: Tensor, entries: list[int]) -> Tensor:
        out = rows.new_empty(sum(entries), *rows.shape[1:])
        parts = out.split_with_sizes(entries)
        self._requests.append(
            call_on_lists(self._world, "all_gather", [rows], parts, lane=_LANE, wait=self._waits)
        )
        return out
