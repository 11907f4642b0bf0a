"""Runs the distributed tests that come in PyTorch's wheel, and prints the outcome as JSON.

They read their settings as they are imported, so they need a process of their own.
"""

import json
import multiprocessing
import os
import re
import sys
import unittest

RANKS = 3
# PyTorch's logger calls every backend from outside it "custom".
IMPOSSIBLE = {"test_ddp_logging_data_cpu"}


def import_as_gloo():
    """Most tests are skipped at import unless the backend is one of PyTorch's own."""
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), CUDA_VISIBLE_DEVICES="")
    import torch._dynamo  # noqa: F401  Or each rank of each test would.
    from torch.testing._internal import common_distributed as common

    # The subgroup tests ask for 8 ranks, but need only 3.
    common.skip_if_small_worldsize = lambda test: test
    from torch.testing._internal.distributed import distributed_test as tests

    for features in common.DistTestCases.backend_feature.values():
        if "gloo" in features:
            features.add("hccl")
    common.TIMEOUT_DEFAULT = 60
    common.TIMEOUT_OVERRIDE.clear()
    os.environ["BACKEND"] = tests.BACKEND = "hccl"
    return tests


def main():
    tests = import_as_gloo()
    import hccl.torch  # noqa: F401

    class Case(tests.TestDistBackend, tests.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            tests.INIT_METHOD = os.environ["INIT_METHOD"]
            self._start_processes(multiprocessing.get_context("fork").Process)

        def run_test(self, name, pipe):
            # These choose a model by the backend's name, once the group exists.
            if "accumulate_gradients" in name:
                tests.BACKEND = "gloo"
            super().run_test(name, pipe)

    names = sorted(set(unittest.TestLoader().getTestCaseNames(Case)) - IMPOSSIBLE)
    for test in (getattr(Case, name) for name in names):
        if re.search("MPI supports.*all_to_all", getattr(test, "__unittest_skip_why__", "")):
            test.__unittest_skip__ = False
    result = unittest.TestSuite(map(Case, names)).run(unittest.TestResult())
    failed = {test.id(): report for test, report in result.failures + result.errors}
    passed = len(names) - len(result.skipped) - len(failed)
    with open(sys.argv[1], "w") as file:
        json.dump({"passed": passed, "failed": failed}, file)


if __name__ == "__main__":
    main()
