"""The TensorFlow ops. Each `check_` function in tensorflow_jobs runs on every rank of a new job."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CHECKS = [
    f"{path.stem}.{name}"
    for path in sorted((HERE / "tensorflow_jobs").glob("*.py"))
    for name in re.findall(r"^def (check_\w+)", path.read_text(), re.MULTILINE)
]


@pytest.fixture(scope="module")
def launcher():
    command = [sys.executable, "-m", "tensorflow_jobs"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=HERE, start_new_session=True, **pipes) as process:
        yield process
        os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("check", CHECKS)
def test_job(launcher, tmp_path, check):
    print(json.dumps([check, str(tmp_path)]), file=launcher.stdin, flush=True)
    flaw = json.loads(launcher.stdout.readline())
    if flaw:
        logs = [f"--- {log.name}\n{log.read_text()}" for log in sorted(tmp_path.glob("*.log"))]
        pytest.fail("\n".join([flaw, *logs]), pytrace=False)


def test_the_example_learns_under_hccl_run():
    example = HERE.parents[1] / "examples/python/tensorflow_training.py"
    command = [sys.executable, "-m", "hccl", "run", "-n", "2", sys.executable, example]
    outcome = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert outcome.returncode == 0, outcome.stderr
    for rank in (0, 1):
        assert f"rank {rank} of 2 learned [2.0, -3.0, 0.5]" in outcome.stdout
