"""What the kit runs, in sections."""

import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

KIT = Path(__file__).resolve().parent.parent
BIN, SCRIPTS = KIT / "bin", KIT / "scripts"

ON_GPUS = {"HCCL_DEVICE": "cuda", "HCCL_DEVICE_COUNT": "4"}
SMALL_CHUNKS = ON_GPUS | {"HCCL_BUFFSIZE": "1"}
MAPPED = {"HCCL_CUDA_MAP_BUFFERS": "1"}
ONE_QUEUE = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
# Otherwise nothing would say that calls are slow because they go through the host.
EXPLAINED = {"ASCEND_GLOBAL_LOG_LEVEL": "2", "HCCL_DEBUG_CONFIG": "resource"}


@dataclass
class Step:
    title: str
    command: list[str | Path]
    seconds: int = 30
    # An empty one is unset.
    variables: dict[str, str] = field(default_factory=dict)
    # Whether the report has its output even if it passes.
    is_shown: bool = False
    # Whether it must print the lines that it does on the CPU.
    is_as_on_cpu: bool = False


# Gives the lines that a command prints.
Lister = Callable[[list[str | Path]], list[str]]


@dataclass
class Section:
    """It has these `seconds`, and what earlier ones have left. So many steps run `at_once`."""

    steps: Callable[[bool, Lister], Iterator[Step]]
    seconds: int
    at_once: int = 1


def python(script: str, *arguments: str) -> list[str | Path]:
    return [sys.executable, SCRIPTS / script, *arguments]


def probe(is_simulated: bool, _: Lister) -> Iterator[Step]:
    if shutil.which("nvidia-smi") and not is_simulated:
        yield Step("nvidia-smi", ["nvidia-smi"], 10, is_shown=True)
    yield Step("the driver's facts", python("probe.py", "facts"), 15, is_shown=True)
    # The driver keeps the result, so that no later step's time includes compiling.
    yield Step("compiling the kernels", python("probe.py", "load_kernels"))
    for title, variables in [("", {}), (", on one queue", ONE_QUEUE)]:
        gating = python("probe.py", "gating")
        yield Step(f"a wait for later work{title}", gating, 15, variables, is_shown=True)
    title = "mapping a peer's memory behind a waiting stream"
    yield Step(title, python("probe.py", "late_binding"), is_shown=True)
    # Its first start on a fresh machine reads gigabytes.
    device = "cpu" if is_simulated else "cuda"
    start = f"import torch, hccl.torch; print(torch.__version__, torch.ones(1, device='{device}'))"
    yield Step("starting PyTorch", [sys.executable, "-c", start], 60, is_shown=True)


def rust(is_simulated: bool, lines: Lister) -> Iterator[Step]:
    variables = {"GPU_TESTS_DRIVER": str(KIT / "simulated") if is_simulated else "real"}
    # Some of them make servers of network namespaces, which loopback does not join.
    variables["HCCL_SOCKET_IFNAME"] = ""
    # They expect its default, which comes before their deadline.
    variables["HCCL_STALL_WARNING"] = ""
    for line in lines([BIN / "gpu-tests", "--list", "--format=terse"]):
        name = line.removesuffix(": test")
        yield Step(name, [BIN / "gpu-tests", "--exact", name], 45, variables)


def c(_: bool, lines: Lister) -> Iterator[Step]:
    for example in sorted((KIT / "examples").iterdir()):
        command: list[str | Path] = [example]
        if example.name == "rank_table":
            command = [BIN / "hccl", "run", "-n", "2", example, SCRIPTS / "rank_table.json"]
        yield Step(f"the example {example.name}", command, variables=ON_GPUS, is_as_on_cpu=True)
    for name in lines([BIN / "scenarios"]):
        for title, variables in [(name, {}), (f"{name}, on one queue", ONE_QUEUE)]:
            yield Step(title, [BIN / "scenarios", name], variables=SMALL_CHUNKS | variables)
    name = "every_call_among_processes"
    command = [BIN / "scenarios", name]
    yield Step(f"{name}, with mapped buffers", command, variables=SMALL_CHUNKS | MAPPED)


def pytorch(is_simulated: bool, _: Lister) -> Iterator[Step]:
    checks = python("torch_checks.py", *["--simulated"] * is_simulated)
    yield Step("on the device, on many queues", checks, 60, SMALL_CHUNKS, is_shown=True)
    yield Step("on the device, on one queue", checks, 60, SMALL_CHUNKS | ONE_QUEUE)
    yield Step("with mapped buffers", checks, 60, SMALL_CHUNKS | MAPPED)
    yield Step("through the host", checks, 60)


def speed(is_simulated: bool, _: Lister) -> Iterator[Step]:
    """On the simulated driver this only tries the programs, so the sizes are small."""
    mebibytes = 1 if is_simulated else 128
    sizes = [8, 4 << 10, *([] if is_simulated else [64 << 10, 1 << 20, 16 << 20, 128 << 20])]
    bench = python("torch_bench.py", "cpu" if is_simulated else "cuda", *map(str, sizes))
    sweep = f"-b 4K -e {mebibytes}M -f 8 -n {2 if is_simulated else 20} -w 2".split()
    counts = ["2"] if is_simulated else ["2", "4"]
    for ranks in counts:
        threads: list[str | Path] = [BIN / "threads", ranks, str(mebibytes)]
        yield Step(f"{ranks} threads, {mebibytes} MiB", threads, 20, ON_GPUS, is_shown=True)
    # The default comes first, in case hangs use up the section's time.
    for way, variables in [("", ON_GPUS), (", with mapped buffers", ON_GPUS | MAPPED)]:
        for ranks in counts:
            test: list[str | Path] = [BIN / "hccl", "test", "--ranks", ranks, *sweep]
            command = [BIN / "hccl", "run", "-n", ranks, *bench]
            yield Step(f"{ranks} processes{way}", test, 25, variables | EXPLAINED, is_shown=True)
            yield Step(f"{ranks} processes of PyTorch{way}", command, 70, variables, is_shown=True)


def sanitizer(is_simulated: bool, _: Lister) -> Iterator[Step]:
    """It comes with CUDA's toolkit, so it may be missing."""
    tool = shutil.which("compute-sanitizer") or shutil.which(
        "/usr/local/cuda/bin/compute-sanitizer"
    )
    if tool and not is_simulated:
        # The library expects the driver to refuse some look-ups.
        options = ["--error-exitcode=1", "--target-processes=all", "--report-api-errors=no"]
        for name in ("every_call_among_threads", "every_call_among_processes"):
            yield Step(name, [tool, *options, BIN / "scenarios", name], 40, SMALL_CHUNKS)
        tests: list[str | Path] = [tool, *options, BIN / "gpu-tests", "kernels::"]
        yield Step("the kernels", tests, 40, {"GPU_TESTS_DRIVER": "real"})


# Together they have 560 seconds.
SECTIONS = {
    "probe": Section(probe, 70),
    "rust": Section(rust, 135, at_once=4),
    "c": Section(c, 55, at_once=4),
    "pytorch": Section(pytorch, 70, at_once=4),
    "speed": Section(speed, 190),
    "sanitizer": Section(sanitizer, 40, at_once=3),
}
