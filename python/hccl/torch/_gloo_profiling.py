"""The profiler's records of Gloo's calls, which programs and tools look for by name."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import _record_function_with_args_enter
from torch.futures import Future


@contextlib.contextmanager
def recorded(title: str, arguments: Sequence[Any]) -> Iterator[None]:
    """As Gloo's, the record has the shapes of the call's inputs, and is asynchronous."""
    # Outputs come before inputs.
    inputs = [it for it in arguments[:2] if isinstance(it, Tensor | list | tuple)][-1:]
    record = _record_function_with_args_enter(f"gloo:{title}", *_flat(inputs))
    ending: Future[None] = Future()
    with torch._C.DisableTorchFunctionSubclass():
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, ending)
    try:
        yield
    finally:
        # A record is asynchronous if another thread ends it. That must not outlast the profiler.
        thread = threading.Thread(target=ending.set_result, args=(None,), name="hccl-profile")
        thread.start()
        thread.join()


def _flat(tensors: Any) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        return [tensors]
    return [tensor for item in tensors for tensor in _flat(item)]
