"""The benchmark's own workings. Its timers check every result; no test looks at a time."""

import fcntl
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from bench.report import speed_ups, steepest_steps, time_kept
from bench.runs import WORKLOADS
from bench.timing import Sample, Times, ratio
from ranks import ROOT, output_of


def test_only_runs_whose_cores_lay_alike_are_compared():
    near, far = Sample(1, 0.1), Sample(9, 0.5)
    assert ratio([Sample(2, 0.11)], [near, far, far]) == 2
    assert ratio([Sample(18, 5)], [near, far, far]) == 2


def test_a_row_is_judged_against_its_fastest_rival():
    calls = {"ours": [1, 8], "a": [4, 32], "b": [8, 2]}
    samples = {
        (name, "Op", size): [Sample(call, 1)]
        for name, row in calls.items()
        for size, call in zip([8, 2048], row, strict=True)
    }
    times = Times(["Op"], [8, 2048], samples)
    table = speed_ups(times, "ours", ["a", "b"])
    assert "mean 1.00x, worst row 0.25x" in table
    assert table.endswith(
        "| | 8 B | 2 KiB |\n|---|---:|---:|\n| Op | 4.00x (1.00) | 0.25x (8.00) |\n\n"
        "Lost: Op of 2 KiB to b."
    )
    assert "8.00x to 2 KiB" in steepest_steps(times, "ours")


def test_the_time_kept_is_a_share_of_that_between_the_rival_and_the_limit():
    steps = {"rival": 30_000, "ours": 13_000, "limit": 10_000}
    times = Times(["Step"], [1], {(name, "Step", 1): [Sample(it, 1)] for name, it in steps.items()})
    assert time_kept(times, "ours", "rival", "limit").endswith("| 30.0 | 13.0 | 10.0 | 85% |")


@pytest.fixture(scope="session")
def sdk(tmp_path_factory):
    """A copy, since another of pytest's workers may replace the original."""
    with open(__file__) as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        build = ["cargo", "xtask", "sdk", "--profile", "dev"]
        original = subprocess.check_output(build, cwd=ROOT, text=True).strip()
        return shutil.copytree(original, tmp_path_factory.mktemp("bench") / "sdk", symlinks=True)


def bench(sdk, folder, *options):
    command = [sys.executable, "-m", "bench", "--sdk", sdk, "--folder", folder]
    return output_of(*command, "--peers", "--rounds=1", *options, cwd=ROOT)


@pytest.mark.parametrize(
    ("runs", "options"),
    [(["runtime", "sums"], []), (["read", "burst", "torch"], ["--operations", "AllGather"])],
)
def test_it_writes_tables_and_plots(runs, options, sdk, tmp_path):
    bench(sdk, tmp_path, "--runs", *runs, "--sizes", "8", "1048576", *options)
    for run in runs:
        assert "| | 8 B | 1 MiB |" in (tmp_path / f"{run}.md").read_text()
        assert "microseconds" in "".join(
            ElementTree.parse(tmp_path / f"{run}.svg").getroot().itertext()
        )


def test_every_workload_runs_and_agrees_with_gloo(sdk, tmp_path):
    bench(sdk, tmp_path, "--runs", "workloads", "--gpt", "1", "8", "2")
    rows = (tmp_path / "workloads.md").read_text().splitlines()[4:]
    assert [row.split()[1] for row in rows] == WORKLOADS
