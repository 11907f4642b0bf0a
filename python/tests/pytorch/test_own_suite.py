"""PyTorch's own tests."""

import json
import sys
from pathlib import Path

from ranks import output_of

from .groups import needs_torch


@needs_torch(2, 16)
def test_all_that_run_on_cpus_pass(tmp_path):
    output_of(
        sys.executable, Path(__file__).with_name("own_suite.py"), tmp_path / "out", deadline=900
    )
    outcome = json.loads((tmp_path / "out").read_text())
    assert not outcome["failed"], "\n".join(map("\n".join, outcome["failed"].items()))
    assert outcome["passed"] >= 122
