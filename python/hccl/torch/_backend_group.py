"""A process group that holds our backend, for PyTorch 2.14 and later."""

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from ._backend import Backend


class BackendGroup(dist.ProcessGroup):
    """Calls that this does not override reach the backend through PyTorch's dispatcher."""

    def __init__(self, store: Store, backend: Backend) -> None:
        super().__init__(store, backend.rank(), backend.size())
        self._backend = backend
        backend.serve(self)

    # PyTorch's own group reads these from fields of the backend that Python cannot change.
    def getRank(self) -> int:
        return self._backend.rank()

    def getSize(self) -> int:
        return self._backend.size()
