"""The `hccl` program that comes with the package."""

import importlib.metadata
import json
import subprocess
import sys

import hccl


def program(*words):
    command = [sys.executable, "-m", "hccl", *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_the_versions_agree():
    assert importlib.metadata.version("hccl-rs") == hccl.__version__
    assert program("--version").stdout == f"hccl {hccl.__version__}\n"


def test_it_starts_copies_of_itself():
    outcome = program("test", "--ranks", "3", "--json", "-e", "64K")
    assert outcome.returncode == 0, outcome.stderr
    rows = [json.loads(line) for line in outcome.stdout.splitlines()]
    assert rows
    assert all(row["ranks"] == 3 for row in rows)


def test_it_passes_on_a_status():
    assert program("run", "-n", "2", "sh", "-c", "exit 7").returncode == 7
