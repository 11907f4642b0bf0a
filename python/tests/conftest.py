import logging
import os

import pytest

os.environ.update(HCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
# Before PyTorch is imported. A process that has used OpenMP's threads cannot fork ranks.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
# Tests read the ranks' standard error, and pytest's own handlers would take the lines from it.
logging.getLogger("hccl").disabled = True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI a test may skip only for PyTorch's version, so that no suite is lost unseen."""
    report = yield
    if report.skipped and "CI" in os.environ and "PyTorch" not in str(report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"with CI set, no skip: {report.longrepr[2]}"
    return report
