"""Filling outputs from their stand-ins, once and on whichever thread first finds the call over."""

import contextlib
import threading

import torch

from .._native import Error
from ._call import Call


class Copier:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Collectives whose outputs are not filled yet, in their order.
        self.waiting: dict[Call, None] = {}

    def follow(self, call: Call) -> None:
        """Takes note of a new collective, and fills the outputs of all that are over.

        So one whose work is never waited for still has its result after a barrier, as with Gloo.
        """
        if call.copies:
            self.waiting[call] = None
        for earlier in list(self.waiting):
            with contextlib.suppress(Error):  # Its own work reports that.
                if not all(request.wait(0) for request in earlier.requests):
                    return
                self.copy_back(earlier)
            self.waiting.pop(earlier, None)

    def copy_back(self, call: Call) -> None:
        """The call must have succeeded."""
        # Like any backend's writes, these go unseen by autograd, whatever the thread's mode.
        with self._lock, torch.inference_mode():
            self.waiting.pop(call, None)
            for tensor, data in call.copies:
                tensor.data.copy_(data)
            call.copies = []
