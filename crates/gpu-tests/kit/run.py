"""Probes this machine's GPU, tests and times hccl-rs on it, and writes one report.

It takes under 10 minutes, needs no network, and installs nothing.
"""

import argparse
import contextlib
import os
import platform
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from steps import KIT, SECTIONS, Section, Step

# The seconds that a launcher gets to end its ranks, and then a killed process to go.
GRACE = 2
MOST_LINES = 200


@dataclass
class Outcome:
    verdict: str
    seconds: float = 0
    output: str = ""


class Runner:
    def __init__(self, is_simulated: bool) -> None:
        # Copying the kit to this machine may have dropped the permission.
        for program in [*(KIT / "bin").iterdir(), *(KIT / "examples").iterdir()]:
            if not os.access(program, os.X_OK):
                program.chmod(0o755)
        self.is_stopping = threading.Event()
        settings = ("HCCL_", "ASCEND_", "CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_CACHE_")
        inherited = {name: it for name, it in os.environ.items() if not name.startswith(settings)}
        own = {"HCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        # A step that hangs should say for whom it waits, before it is killed.
        own["HCCL_STALL_WARNING"] = "10"
        # Without a home to write in, the driver would compile the kernels for every process.
        self._cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        own["CUDA_CACHE_PATH"] = self._cache.name
        self._variables = inherited | own | {"PYTHONUNBUFFERED": "1", "PYTHONWARNINGS": "ignore"}
        libraries = [KIT / "lib", *[KIT / "simulated"] * is_simulated]
        for name, folders in {"LD_LIBRARY_PATH": libraries, "PYTHONPATH": [KIT / "python"]}.items():
            paths = [*map(str, folders), os.getenv(name)]
            self._variables[name] = ":".join(filter(None, paths))

    def lines(self, command: list[str | Path]) -> list[str]:
        outcome = self._execute(command, {}, 10)
        # A program of scenarios lists them as its usage.
        if outcome.verdict not in ("passed", "failed with 2") or not outcome.output:
            raise RuntimeError(f"{command[0]} {outcome.verdict}: {outcome.output}")
        return outcome.output.splitlines()

    def run(self, step: Step, deadline: float) -> Outcome:
        def execute(variables: dict[str, str]) -> Outcome:
            left = deadline - time.monotonic()
            if left < 1 or self.is_stopping.is_set():
                return Outcome("omitted for lack of time")
            outcome = self._execute(step.command, variables, min(step.seconds, left))
            if outcome.verdict == "hung" and (left < step.seconds or self.is_stopping.is_set()):
                outcome.verdict = "stopped for lack of time"
            return outcome

        outcome = execute(step.variables)
        if step.is_as_on_cpu and outcome.verdict == "passed":
            cpu = execute({})
            if sorted(cpu.output.splitlines()) != sorted(outcome.output.splitlines()):
                output = f"{outcome.output}On the CPU ({cpu.verdict}):\n{cpu.output}"
                return Outcome("failed to print the same", outcome.seconds, output)
        return outcome

    def _execute(self, command: list[str | Path], own: dict[str, str], seconds: float) -> Outcome:
        # A file, since a pipe would stay open for as long as any straggler lived.
        with tempfile.TemporaryDirectory() as folder, Path(folder, "output").open("ab") as output:
            start = time.monotonic()
            try:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd=folder,
                    env={name: it for name, it in (self._variables | own).items() if it},
                    start_new_session=True,
                )
            except OSError as error:
                return Outcome("failed to start", 0, str(error))
            is_in_time = _ends_within(process, seconds, self.is_stopping)
            for number in (signal.SIGTERM, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, number)
                # One that is stuck in the driver may never go.
                _ends_within(process, GRACE, threading.Event())
            code = process.poll()
            verdict = "hung" if not is_in_time else f"failed with {code}" if code else "passed"
            text = Path(output.name).read_text(errors="replace")
            for log in sorted(Path(folder).glob("*.log")):
                if logged := log.read_text(errors="replace"):
                    text += f"{log.name}:\n{logged}"
            return Outcome(verdict, time.monotonic() - start, text)


def _ends_within(process: subprocess.Popen[bytes], seconds: float, stop: threading.Event) -> bool:
    """Leaves it unreaped, so that its group's id cannot pass to a stranger."""
    deadline = time.monotonic() + seconds
    while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if time.monotonic() > deadline or stop.wait(0.005):
            return False
    return True


class Report:
    """The file is whole after every step, in case the kit is cut short."""

    def __init__(self, path: Path, is_simulated: bool) -> None:
        self._path, self._start = path, time.monotonic()
        self.verdicts: Counter[str] = Counter()
        self._body: list[str] = []
        self._head = [
            (KIT / "VERSION").read_text().strip(),
            f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}",
            *["THE DRIVER IS SIMULATED, so no time or finding is a GPU's."] * is_simulated,
        ]
        self.write("unfinished")

    def add(self, section: str, step: Step, outcome: Outcome) -> None:
        self.verdicts[outcome.verdict.split()[0]] += 1
        lines = [f"{section}: {step.title}: {outcome.verdict} ({outcome.seconds:.1f} s)"]
        if step.is_shown or outcome.verdict != "passed" or "skipped" in outcome.output.lower():
            output = outcome.output.splitlines()
            if len(output) > MOST_LINES:
                output[MOST_LINES // 2 : -MOST_LINES // 2] = ["..."]
            lines += [f"    {line}" for line in output]
        print(*lines, sep="\n", flush=True)
        self._body += lines
        self.write("unfinished")

    def write(self, state: str) -> str:
        counts = ", ".join(f"{count} {verdict}" for verdict, count in self.verdicts.items())
        summary = f"{state} after {time.monotonic() - self._start:.0f} s: {counts}"
        self._path.write_text("\n".join([*self._head, summary, "", *self._body, ""]))
        return summary


def run_section(
    name: str, steps: list[Step], section: Section, runner: Runner, report: Report, deadline: float
) -> None:
    with ThreadPoolExecutor(min(section.at_once, os.cpu_count() or 1)) as pool:
        outcomes = pool.map(lambda step: runner.run(step, deadline), steps)
        for step, outcome in zip(steps, outcomes, strict=True):
            report.add(name, step, outcome)


def main() -> None:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"only these, of: {' '.join(SECTIONS)}")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"), metavar="FILE")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="the steps with it in their title"
    )
    parser.add_argument("--simulated", action="store_true", help="on the simulated driver")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()}")

    runner, report = Runner(arguments.simulated), Report(arguments.report, arguments.simulated)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: runner.is_stopping.set())
    deadline = time.monotonic()
    for name, section in SECTIONS.items():
        deadline += section.seconds
        if name not in (arguments.sections or SECTIONS) or runner.is_stopping.is_set():
            continue
        try:
            steps = list(section.steps(arguments.simulated, runner.lines))
        except RuntimeError as error:
            report.add(name, Step("listing its steps", []), Outcome("failed", 0, str(error)))
        else:
            chosen = [step for step in steps if arguments.only in step.title]
            run_section(name, chosen, section, runner, report, deadline)
    print(report.write("interrupted" if runner.is_stopping.is_set() else "finished"))
    print("The report is", arguments.report.resolve())
    sys.exit(set(report.verdicts) != {"passed"} or runner.is_stopping.is_set())


if __name__ == "__main__":
    main()
