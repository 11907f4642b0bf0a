"""The process group for `torchft`, which must be installed."""

from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torchft.process_group import ProcessGroupWrapper

from ._errors import CAUGHT, translate
from ._joining import join_by_store
from ._options import Options, settings_of
from ._version import TORCH_VERSION as _TORCH_VERSION

__all__ = ["ProcessGroupHccl"]

if _TORCH_VERSION >= (2, 14):
    from ._backend import Backend
    from ._backend_group import BackendGroup
else:
    from ._process_group import ProcessGroup


class ProcessGroupHccl(ProcessGroupWrapper):  # type: ignore[misc]
    """Takes the place of `torchft.ProcessGroupGloo`.

    `timeout` limits how long ranks wait to meet, and how long a call waits without progress.
    """

    def __init__(
        self, timeout: timedelta = timedelta(seconds=60), options: Options | None = None
    ) -> None:
        super().__init__(timeout)
        self._options = options

    def _create_pg(self, store: Store, rank: int, world_size: int) -> dist.ProcessGroup:
        try:
            settings = settings_of(
                self._options, self._timeout, f"torchft quorum {self._quorum_id}"
            )
        except CAUGHT as error:
            raise translate(error) from None
        settings.join_timeout = self._timeout
        membership = join_by_store(store, rank, world_size, settings, self._global_ranks or ())
        if _TORCH_VERSION >= (2, 14):
            return BackendGroup(store, Backend(membership))
        return ProcessGroup(membership)

    def getBackendName(self) -> str:
        return "torchft-hccl"

    def shutdown(self) -> None:
        """Waits for unfinished collectives, and closes the links."""
        if (group := self._pg) is not None:
            group.shutdown()
        super().shutdown()
