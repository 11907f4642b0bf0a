"""Installing, building and starting what is timed."""

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

SOURCES = Path(__file__).parent

PEERS = {
    "ompi": "Open MPI",
    "ucc": "Open MPI with UCC",
    "mpich": "MPICH",
    "mvapich": "MVAPICH",
    "nocma": "MVAPICH without CMA",
    "impi": "Intel MPI",
}
# The peers that are another's installation with other settings.
VARIANTS = {"ucc": "ompi", "nocma": "mvapich"}

Words = Sequence[str | Path]


@dataclass(frozen=True)
class Contender:
    """It is run as `command SHARED_FILE OPERATION arguments BYTES...`."""

    name: str
    command: Words
    arguments: Words = ()
    variables: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Workshop:
    """Makes the contenders of one run."""

    sdk: Path
    folder: Path
    ranks: int
    memory: str = "runtime"
    over_tcp: bool = False
    pattern: str = "single"

    def hccl(self, name: str = "hccl-rs", data_type: str = "f32", **variables: str) -> Contender:
        program = self._compile("hccl", self.sdk / "include", self.sdk / "lib64", "-lhccl")
        variables |= {"HCCL_SOCKET_IFNAME": "lo", "HCCL_LINK": "tcp" if self.over_tcp else "shm"}
        return self._timer(name, [*self._own_launcher(), program], variables, data_type)

    def floor(self) -> Contender:
        program = self._compile("floor", SOURCES, SOURCES)
        return self._timer("the floor", [*self._own_launcher(), program], {})

    def mpi(self, peer: str) -> Contender:
        home = self._install(VARIANTS.get(peer, peer))
        program = self._compile("mpi", home / "include", home / "lib", "-lmpi")
        command: Words = [home / "bin/mpiexec", *self._mpi_flags(peer), "-n", f"{self.ranks}"]
        variables = {"PATH": f"{home}/bin:{os.environ['PATH']}", "I_MPI_ROOT": str(home)}
        return self._timer(PEERS[peer], [*command, program], variables)

    def pytorch(self, program: str, *modules: Path) -> Contender:
        """One of `bench.pytorch`, which may import from the folders `modules`."""
        # Gloo's own threads need the other cores, so no rank is pinned.
        launcher: Words = [self.sdk / "bin/hccl", "run", "-n", f"{self.ranks}"]
        variables = {"GLOO_SOCKET_IFNAME": "lo", "HCCL_SOCKET_IFNAME": "lo"}
        folders = [SOURCES.parent, *modules, os.getenv("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(str(it) for it in folders if it)
        command: Words = [*launcher, sys.executable, "-m", f"bench.pytorch.{program}"]
        return Contender(program, command, variables=variables)

    def deepspeed(self) -> Path:
        """The folder of its shared-memory operator, built from its sources and with its flags."""
        home, name = self.folder / "peers/deepspeed", "deepspeed_shm_comm"
        built, sources = home / "operator", home / "deepspeed/ops/csrc/cpu/comm"
        if not (built / f"{name}.so").exists():
            print(f"Installing DeepSpeed in {home}", file=sys.stderr)
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
            _run(*install, "--target", home, "deepspeed~=0.20.4", "ninja", DS_BUILD_OPS="0")
            built.mkdir(exist_ok=True)
            files = [str(sources / it) for it in ("shm_interface.cpp", "shm.cpp")]
            load = f"load({name!r}, {files}, ['-O2', '-fopenmp'], build_directory={str(built)!r})"
            script = f"from torch.utils.cpp_extension import load; {load}"
            _run(sys.executable, "-c", script, PATH=f"{home}/bin:{os.environ['PATH']}")
        return built

    @property
    def _is_oversubscribed(self) -> bool:
        return self.ranks > len(os.sched_getaffinity(0))

    def _timer(
        self, name: str, command: Words, variables: dict[str, str], data_type: str = "f32"
    ) -> Contender:
        sharing = {"TIMER_IS_OVERSUBSCRIBED": "1"} if self._is_oversubscribed else {}
        return Contender(name, command, [data_type, self.memory, self.pattern], variables | sharing)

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
        mpich = f"-iface lo -bind-to {binding} -genv UCX_TLS self,sm"
        return {
            "ompi": open_mpi,
            "ucc": f"{open_mpi} {ucc}",
            "mpich": mpich,
            # Whether one copy by the kernel beats two depends on the size and the processor.
            "mvapich": f"{mpich} -genv MPIR_CVAR_CH4_CMA_ENABLE 1",
            "nocma": f"{mpich} -genv MPIR_CVAR_CH4_CMA_ENABLE 0",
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


def _run(*command: str | Path, **variables: str) -> None:
    subprocess.run(command, check=True, env=os.environ | variables, stdout=subprocess.DEVNULL)
