"""What is compared with what."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

from . import report
from .contenders import SOURCES, Contender, Workshop
from .timing import Times, measure, measure_in_one_job

OPERATIONS = ["AllReduce", "AllGather", "ReduceScatter", "Broadcast", "AlltoAll"]
SUMS = ["AllReduce", "ReduceScatter"]
SIZES = [8, 256, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20]
SIZES_BETWEEN = [48, 1000, 12 << 10, 40 << 10, 160 << 10, 384 << 10, 3 << 20, 48 << 20]
WORKLOADS = ["DDP", "FSDP2", "Decoding", "FunctionalDecoding"]


class Run:
    """Each public method is a run, and returns its paragraphs of the report."""

    def __init__(self, name: str, options: Namespace) -> None:
        self._name, self._options = name, options

    def runtime(self) -> list[str]:
        """Each library's own memory, against every peer and the floor"""
        return self._in_pattern("single")

    def read(self) -> list[str]:
        """As `runtime`, and the output is read after each call"""
        return self._in_pattern("read")

    def burst(self) -> list[str]:
        """As `runtime`, and 8 calls are queued before one completion"""
        return self._in_pattern("burst")

    def plain(self) -> list[str]:
        """Memory from `malloc`"""
        return self._against_mpi(self._workshop(memory="plain"), self._options.peers)

    def tcp(self) -> list[str]:
        """Loopback TCP"""
        return self._against_mpi(self._workshop(over_tcp=True), ["ompi"])

    def many(self) -> list[str]:
        """8 ranks"""
        sizes = [32, 64 << 10, 1 << 20, 16 << 20]
        return self._against_mpi(self._workshop(ranks=8), ["ompi"], sizes)

    def torch(self) -> list[str]:
        """PyTorch"""
        options, program = self._options, self._workshop().pytorch("calls")
        sizes = sorted(options.sizes or set(SIZES) - {256})
        times = measure_in_one_job(program, options.operations or OPERATIONS, sizes, options.rounds)
        self._plot(times, ["hccl-rs", "Gloo"])
        return [report.speed_ups(times, "hccl-rs", ["Gloo"])]

    def deepspeed(self) -> list[str]:
        """AllReduce from PyTorch, against DeepSpeed's shared-memory operator"""
        # Its x86 kernels would end the process on a processor that lacks their instructions.
        flags = Path("/proc/cpuinfo").read_text().split()
        lacked = {"avx2", "avx512bw"} - set(flags) if "sse2" in flags else set()
        if "avx2" in lacked:
            return ["Skipped: DeepSpeed's operator needs AVX2, which this processor lacks."]
        options, workshop = self._options, self._workshop()
        program, sizes = workshop.pytorch("inference", workshop.deepspeed()), options.sizes or SIZES
        times = measure_in_one_job(
            program, ["f32", "bf16"], sorted(sizes), options.rounds, has_bf16=not lacked
        )
        ours = ["dist.all_reduce", "Communicator.all_reduce"]
        self._plot(times, [*ours, "DeepSpeed"])
        tables = [report.speed_ups(times, name, ["DeepSpeed"]) for name in ours]
        note = (
            "DeepSpeed's bf16 is skipped, since it needs AVX-512, which this processor lacks. "
            "The bf16 rows are against its f32 on as many bytes."
        )
        return [*tables, note] if lacked else tables

    def workloads(self) -> list[str]:
        """Whole steps of a GPT, between Gloo and a backend that does nothing"""
        options, (layers, width, tokens) = self._options, self._options.gpt
        program = self._workshop().pytorch("workloads", SOURCES.parent / "examples/python")
        times = measure_in_one_job(
            program, options.workloads, [tokens], options.rounds, layers=layers, width=width
        )
        return [report.time_kept(times, "hccl-rs", "Gloo", "nothing")]

    def sums(self) -> list[str]:
        """16-bit floats and strict mode, against the default on as many bytes of f32"""
        hccl = self._workshop().hccl
        others = [hccl("bf16", "bf16"), hccl("f16", "f16")]
        others.append(hccl("strict", HCCL_DETERMINISTIC="strict"))
        times = self._time([hccl("f32"), *others], SIZES, SUMS)
        return [report.speed_ups(times, other.name, ["f32"]) for other in others]

    def doubling(self) -> list[str]:
        """How the time grows when the size doubles"""
        ours = self._workshop().hccl()
        times = self._time([ours], [8 << shift for shift in range(25)])
        return [report.steepest_steps(times, ours.name)]

    def _in_pattern(self, pattern: str) -> list[str]:
        workshop = self._workshop(pattern=pattern)
        return self._against_mpi(workshop, self._options.peers, with_floor=workshop.ranks == 2)

    def _against_mpi(
        self,
        workshop: Workshop,
        peers: Sequence[str],
        sizes: Sequence[int] = SIZES,
        with_floor: bool = False,
    ) -> list[str]:
        ours, rivals = workshop.hccl(), [workshop.mpi(peer) for peer in peers]
        floors = [workshop.floor()] if with_floor else []
        times = self._time([ours, *rivals, *floors], sizes)
        table = report.speed_ups(times, ours.name, [rival.name for rival in rivals or floors])
        return [table, *(report.over_floor(times, ours.name, floor.name) for floor in floors)]

    def _workshop(
        self,
        ranks: int = 2,
        memory: str = "runtime",
        over_tcp: bool = False,
        pattern: str = "single",
    ) -> Workshop:
        options, ranks = self._options, self._options.ranks or ranks
        return Workshop(options.sdk, options.folder, ranks, memory, over_tcp, pattern)

    def _time(
        self,
        contenders: Sequence[Contender],
        sizes: Sequence[int],
        operations: Sequence[str] = OPERATIONS,
    ) -> Times:
        options = self._options
        operations, sizes = options.operations or operations, sorted(options.sizes or sizes)
        times = measure(contenders, operations, sizes, options.rounds)
        self._plot(times, [it.name for it in contenders])
        return times

    def _plot(self, times: Times, names: Sequence[str]) -> None:
        report.plot(times, names, self._options.folder / f"{self._name}.svg")


RUNS: dict[str, Callable[[Run], list[str]]] = {
    name: run for name, run in vars(Run).items() if not name.startswith("_")
}
