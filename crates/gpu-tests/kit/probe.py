"""Asks the driver what the library's design rests on, without the library.

An answer of "stuck" is a finding, and no failure.
"""

import argparse
import ctypes
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

from driver import Driver, Gate

# The seconds after which a wait counts as stuck.
PATIENCE = 1.0
ATTRIBUTES = {
    "compute capability, major": 75,
    "compute capability, minor": 76,
    "compute mode": 20,
    "unified addressing": 41,
    "registers host memory": 99,
    "64-bit stream memory operations": 122,
}
PEERS_BYTE, BUFFERS = 7, 10


class IpcHandle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 64)]


def facts(cuda: Driver) -> None:
    print("driver for CUDA", cuda.get(c_int, "cuDriverGetVersion").value)
    for device in range(cuda.get(c_int, "cuDeviceGetCount").value):
        name = ctypes.create_string_buffer(256)
        cuda.call("cuDeviceGetName", name, len(name), device)
        print(f"GPU {device}: {name.value.decode()}")
        for title, number in ATTRIBUTES.items():
            print(f"  {title}: {cuda.get(c_int, 'cuDeviceGetAttribute', number, device).value}")
        if device > 0:
            print("  GPU 0 reaches it:", cuda.get(c_int, "cuDeviceCanAccessPeer", 0, device).value)


def load_kernels(cuda: Driver) -> None:
    ptx = Path(__file__).with_name("kernels.ptx").read_bytes()
    cuda.get(c_void_p, "cuModuleGetFunction", cuda.get(c_void_p, "cuModuleLoadData", ptx), b"copy")


def opens_in_time(gate: Gate) -> bool:
    """It is open afterwards in any case."""
    deadline = time.monotonic() + PATIENCE
    while not gate.is_open() and time.monotonic() < deadline:
        time.sleep(0.001)
    was_open = gate.is_open()
    gate.open()
    return was_open


def gating(cuda: Driver) -> None:
    """Can work that is queued later, on another stream, end a stream's wait?"""
    gate = Gate(cuda)
    for count in (1, 40):
        *waiting, other = [cuda.stream() for _ in range(count + 1)]
        for stream in waiting:
            gate.hold(stream)
        gate.open_from(other)
        print(f"{count:2} waiting:", "passes" if opens_in_time(gate) else "stuck", flush=True)
        cuda.call("cuCtxSynchronize")


def lend(cuda: Driver) -> None:
    """The other process of `late_binding`. It keeps its memory until its input ends."""
    stream = cuda.stream()
    for _ in range(BUFFERS):
        memory = cuda.allocate(4 << 20)
        cuda.call("cuMemsetD8Async", memory, PEERS_BYTE, c_size_t(4 << 20), stream)
        cuda.call("cuStreamSynchronize", stream)
        print(bytes(cuda.get(IpcHandle, "cuIpcGetMemHandle", memory)).hex(), flush=True)
    sys.stdin.read()


def late_binding(cuda: Driver) -> None:
    """A stream waits until a thread has mapped a peer's memory. Can it, while another does this?"""
    gate, streams, own = Gate(cuda), [cuda.stream() for _ in range(40)], cuda.allocate(4096)
    first, spare, byte = streams[0], cuda.allocate(64 << 20), ctypes.c_ubyte()

    def download(memory: c_uint64) -> None:
        cuda.call("cuMemcpyDtoHAsync_v2", byref(byte), memory, c_size_t(1), first)
        cuda.call("cuStreamSynchronize", first)

    def fill() -> None:
        for _ in range(5000):
            cuda.call("cuMemsetD8Async", own, 0, c_size_t(4096), first)

    def hold_all() -> None:
        for stream in streams:
            gate.hold(stream)

    actions: dict[str, Callable[[], object]] = {
        "nothing": lambda: None,
        "waiting for the stream": lambda: cuda.call("cuStreamSynchronize", first),
        "waiting for the GPU": lambda: cuda.call("cuCtxSynchronize"),
        "allocating": lambda: cuda.allocate(256 << 20),
        "freeing": lambda: cuda.call("cuMemFree_v2", spare),
        "loading a kernel": lambda: load_kernels(cuda),
        "copying to the host": lambda: download(own),
        "queueing 5000 fills": fill,
        "holding 40 streams": hold_all,
        "pinning memory": lambda: cuda.get(c_void_p, "cuMemHostAlloc", c_size_t(16 << 20), 0),
    }

    def attempt(action: Callable[[], object], handle: IpcHandle) -> str:
        mapped, in_time = c_uint64(), []

        def bind() -> None:
            time.sleep(0.1)
            cuda.call("cuIpcOpenMemHandle_v2", byref(mapped), handle, 1)
            gate.open()

        gate.hold(first)
        threads = [
            threading.Thread(target=bind),
            threading.Thread(target=lambda: in_time.append(opens_in_time(gate))),
        ]
        for thread in threads:
            thread.start()
        action()
        for thread in threads:
            thread.join()
        # The action may have closed it again.
        gate.open()
        download(mapped)
        if byte.value != PEERS_BYTE:
            sys.exit(f"the peer's memory holds {byte.value}, not {PEERS_BYTE}")
        return "passes" if in_time[0] else "stuck"

    command = [sys.executable, __file__, "lend"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:
        assert peer.stdout
        lines = [peer.stdout.readline().decode() for _ in range(BUFFERS)]
        for (title, action), line in zip(actions.items(), lines, strict=True):
            handle = IpcHandle.from_buffer_copy(bytes.fromhex(line))
            print(f"{title:24}{attempt(action, handle)}", flush=True)


if __name__ == "__main__":
    probes = {probe.__name__: probe for probe in (facts, load_kernels, gating, late_binding, lend)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("probe", choices=probes)
    probes[parser.parse_args().probe](Driver())
