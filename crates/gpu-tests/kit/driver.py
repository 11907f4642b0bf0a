"""CUDA's driver, for the first GPU's primary context."""

import ctypes
import mmap
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

_NOT_READY = 600
_NON_BLOCKING, _DEVICE_MAP, _AT_LEAST = 1, 2, 0


class DriverError(RuntimeError):
    pass


class Driver:
    def __init__(self) -> None:
        self._library, self._context, device = ctypes.CDLL("libcuda.so.1"), c_void_p(), c_int()
        self._check("cuInit", self._library.cuInit(0))
        self._check("cuDeviceGet", self._library.cuDeviceGet(byref(device), 0))
        retained = self._library.cuDevicePrimaryCtxRetain(byref(self._context), device)
        self._check("cuDevicePrimaryCtxRetain", retained)

    def call(self, name: str, *arguments: Any) -> bool:
        """False means not ready. Other threads run meanwhile."""
        function = getattr(self._library, name)
        self._check("cuCtxPushCurrent", self._library.cuCtxPushCurrent_v2(self._context))
        result = function(*arguments)
        self._library.cuCtxPopCurrent_v2(byref(c_void_p()))
        self._check(name, 0 if result == _NOT_READY else result)
        return bool(result == 0)

    def get(self, kind: Any, name: str, *arguments: Any) -> Any:
        """The first argument, of a function that writes its result there."""
        result = kind()
        self.call(name, byref(result), *arguments)
        return result

    def stream(self) -> Any:
        return self.get(c_void_p, "cuStreamCreate", _NON_BLOCKING)

    def allocate(self, size: int) -> Any:
        return self.get(c_uint64, "cuMemAlloc_v2", c_size_t(size))

    @staticmethod
    def _check(name: str, result: int) -> None:
        if result:
            raise DriverError(f"{name} gave error {result}")


class Gate:
    """A flag in the host's memory, which holds up streams until it is opened."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._page, self._count = driver, mmap.mmap(-1, mmap.PAGESIZE), 1
        self._flag = ctypes.c_uint32.from_buffer(self._page)
        driver.call("cuMemHostRegister_v2", byref(self._flag), c_size_t(mmap.PAGESIZE), _DEVICE_MAP)
        self._address = driver.get(c_uint64, "cuMemHostGetDevicePointer_v2", byref(self._flag), 0)

    def hold(self, stream: c_void_p) -> None:
        """Closes it, if it was open."""
        self._count = self._flag.value + 1
        self._driver.call("cuStreamWaitValue32_v2", stream, self._address, self._count, _AT_LEAST)

    def open(self) -> None:
        self._flag.value = self._count

    def open_from(self, stream: c_void_p) -> None:
        self._driver.call("cuStreamWriteValue32_v2", stream, self._address, self._count, 0)

    def is_open(self) -> bool:
        return self._flag.value == self._count
