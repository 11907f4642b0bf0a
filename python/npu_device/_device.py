"""An Ascend chip's settings. They are accepted, and every op runs on the CPU as it is written."""

import contextlib
import os
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self


@dataclass(frozen=True)
class Device:
    device_id: int

    def as_default(self) -> Self:
        return self


class Options(SimpleNamespace):
    """Takes any attribute. One that has not been set is another such object."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).setdefault(name, Options())


_OPTIONS = Options()


def open(device_id: int | None = None) -> Device:
    """The device of this number, else of `ASCEND_DEVICE_ID`, else 0. It is no rank's number."""
    given = (os.environ.get("ASCEND_DEVICE_ID") or 0) if device_id is None else device_id
    if not str(given).strip().isdecimal():
        name = "ASCEND_DEVICE_ID" if device_id is None else "device_id"
        raise ValueError(f"{name} is {given!r}; it must be an integer of at least 0")
    return Device(int(given))


def global_options() -> Options:
    """The one object on which a script sets options, such as `precision_mode`."""
    return _OPTIONS


def keep_dtype_scope() -> contextlib.AbstractContextManager[None]:
    """A scope whose ops keep their types, as all ops do here."""
    return contextlib.nullcontext()


def set_npu_loop_size(loop_size: int) -> None:
    """Only checks the number, since the script's own loop makes the steps."""
    if not hasattr(loop_size, "__index__") or loop_size < 1:
        raise ValueError(f"loop_size is {loop_size!r}; pass an integer of at least 1")
