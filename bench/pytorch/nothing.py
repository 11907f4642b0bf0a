"""The backend "nothing", which no real one can beat. Importing this registers it."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FakeWork, Store
from torch.distributed._backends.fake import FakeProcessGroup


class Nothing(dist.ProcessGroup):
    """Its calls leave their outputs as they were.

    PyTorch's fake backend serves only to set a model up, since it goes through the dispatcher and
    fills the outputs.
    """

    def __init__(self, store: Store, rank: int, size: int, timeout: object) -> None:
        super().__init__(store, rank, size)
        fake = FakeProcessGroup._create_internal(rank, size)
        self._register_backend(torch.device("cpu"), self.BackendType.CUSTOM, fake)
        self._set_default_backend(self.BackendType.CUSTOM)
        self._finished = FakeWork()

    def allreduce(self, tensors: list[Tensor], opts: Any) -> dist.Work:  # type: ignore[override]
        return FakeWork(tensors) if opts.asyncOp else self._finished

    def all_gather_single(self, *arguments: Any, **named: Any) -> dist.Work:
        return self._finished

    reduce_scatter_single = all_gather_single


dist.Backend.register_backend("nothing", Nothing, devices=["cpu"])
