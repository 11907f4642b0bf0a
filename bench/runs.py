"""What is compared with what."""

from argparse import Namespace
from collections.abc import Callable, Sequence

from . import report
from .contenders import Contender, Workshop
from .timing import Times, measure

OPERATIONS = ["AllReduce", "AllGather", "ReduceScatter", "Broadcast", "AlltoAll"]
SUMS = ["AllReduce", "ReduceScatter"]
SIZES = [8, 256, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20]


class Run:
    """Each method in `RUNS` plots its times, and returns its paragraphs of the report."""

    def __init__(self, name: str, options: Namespace) -> None:
        self._name, self._options = name, options

    def runtime(self) -> list[str]:
        """Each library's own memory, against every peer and the floor"""
        workshop = self._workshop()
        return self._against_mpi(workshop, self._options.peers, with_floor=workshop.ranks == 2)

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
        workshop = self._workshop()
        ours, gloo = workshop.torch("hccl-rs", "hccl"), workshop.torch("Gloo", "gloo")
        times = self._time([ours, gloo], [size for size in SIZES if size != 256])
        return [report.speed_ups(times, ours.name, [gloo.name])]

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
        self, ranks: int = 2, memory: str = "runtime", over_tcp: bool = False
    ) -> Workshop:
        options = self._options
        return Workshop(options.sdk, options.folder, options.ranks or ranks, memory, over_tcp)

    def _time(
        self,
        contenders: Sequence[Contender],
        sizes: Sequence[int],
        operations: Sequence[str] = OPERATIONS,
    ) -> Times:
        options = self._options
        operations, sizes = options.operations or operations, sorted(options.sizes or sizes)
        times = measure(contenders, operations, sizes, options.rounds)
        report.plot(times, [it.name for it in contenders], options.folder / f"{self._name}.svg")
        return times


RUNS: dict[str, Callable[[Run], list[str]]] = {
    run.__name__: run
    for run in (Run.runtime, Run.plain, Run.tcp, Run.many, Run.torch, Run.sums, Run.doubling)
}
