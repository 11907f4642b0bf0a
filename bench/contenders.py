"""Installing, building and starting what is timed."""

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

SOURCES = Path(__file__).parent

PEERS = {"ompi": "Open MPI", "ucc": "Open MPI with UCC", "mpich": "MPICH", "impi": "Intel MPI"}

Words = Sequence[str | Path]


@dataclass(frozen=True)
class Contender:
    """It is run as `command SHARED_FILE OPERATION arguments BYTES...`."""

    name: str
    command: Words
    arguments: Words
    variables: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Workshop:
    """Makes the contenders of one run."""

    sdk: Path
    folder: Path
    ranks: int
    memory: str = "runtime"
    over_tcp: bool = False

    def hccl(self, name: str = "hccl-rs", data_type: str = "f32", **variables: str) -> Contender:
        program = self._compile("hccl", self.sdk / "include", self.sdk / "lib64", "-lhccl")
        variables |= {"HCCL_SOCKET_IFNAME": "lo", "HCCL_LINK": "tcp" if self.over_tcp else "shm"}
        return self._timer(name, [*self._own_launcher(), program], variables, data_type)

    def floor(self) -> Contender:
        program = self._compile("floor", SOURCES, SOURCES)
        return self._timer("the floor", [*self._own_launcher(), program], {})

    def mpi(self, peer: str) -> Contender:
        home = self._install("ompi" if peer == "ucc" else peer)
        program = self._compile("mpi", home / "include", home / "lib", "-lmpi")
        command: Words = [home / "bin/mpiexec", *self._mpi_flags(peer), "-n", f"{self.ranks}"]
        variables = {"PATH": f"{home}/bin:{os.environ['PATH']}", "I_MPI_ROOT": str(home)}
        return self._timer(PEERS[peer], [*command, program], variables)

    def torch(self, name: str, backend: str) -> Contender:
        # Gloo's own threads need the other cores, so no rank is pinned.
        launcher: Words = [self.sdk / "bin/hccl", "run", "-n", f"{self.ranks}"]
        variables = {"GLOO_SOCKET_IFNAME": "lo", "HCCL_SOCKET_IFNAME": "lo"}
        command: Words = [*launcher, sys.executable, SOURCES / "torch_timer.py"]
        return Contender(name, command, [backend], variables)

    @property
    def _is_oversubscribed(self) -> bool:
        return self.ranks > len(os.sched_getaffinity(0))

    def _timer(
        self, name: str, command: Words, variables: dict[str, str], data_type: str = "f32"
    ) -> Contender:
        sharing = {"TIMER_IS_OVERSUBSCRIBED": "1"} if self._is_oversubscribed else {}
        return Contender(name, command, [data_type, self.memory], variables | sharing)

    def _own_launcher(self) -> Words:
        binding = [] if self._is_oversubscribed else ["--bind"]
        return [self.sdk / "bin/hccl", "run", "-n", f"{self.ranks}", *binding]

    def _mpi_flags(self, peer: str) -> list[str]:
        binding = "none" if self._is_oversubscribed else "hwthread"
        open_mpi = (
            f"--allow-run-as-root --oversubscribe --use-hwthread-cpus --bind-to {binding} --mca pml"
            f" ob1 --mca btl self,{'tcp' if self.over_tcp else 'sm'} --mca btl_tcp_if_include lo"
        )
        ucc = "--mca coll_ucc_enable 1 --mca coll_ucc_priority 100 -x UCX_TLS=self,sm"
        return {
            "ompi": open_mpi,
            "ucc": f"{open_mpi} {ucc}",
            "mpich": f"-iface lo -bind-to {binding} -genv UCX_TLS self,sm",
            "impi": "-iface lo -genv I_MPI_FABRICS shm",
        }[peer].split()

    def _install(self, peer: str) -> Path:
        home = self.folder / "peers" / peer
        if not (home / "include/mpi.h").exists():
            print(f"Installing {PEERS[peer]} in {home}", file=sys.stderr)
            if peer == "impi":
                _run(sys.executable, "-m", "venv", home)
                _run(home / "bin/pip", "install", "--quiet", "impi-rt", "impi-devel")
            else:
                package = "openmpi" if peer == "ompi" else peer
                _run("micromamba", "create", "-yq", "-p", home, "-c", "conda-forge", package)
        return home

    def _compile(self, library: str, headers: Path, libraries: Path, *flags: str) -> Path:
        program = self.folder / "programs" / f"{library}-{headers.parent.name}"
        program.parent.mkdir(parents=True, exist_ok=True)
        sources = [SOURCES / "c/timer.c", SOURCES / f"c/{library}.c"]
        paths = [f"-I{headers}", f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
        _run("cc", "-O3", "-march=native", "-Wall", *sources, *paths, *flags, "-o", program)
        return program


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
