"""PyTorch's own tests of a process group, unchanged, on the back end in BACKEND. ci/torch runs them.

They skip some tests unless the back end is called "gloo". With AS_GLOO=1, leancomm has that name.
"""

import os

import torch
import torch.distributed as dist
from torch.testing._internal.common_distributed import DistTestCases

# The suite reads these as it is imported.
for feature in ("ddp", "subgroup", "plugin"):
    DistTestCases.backend_feature[feature].add("leancomm")

from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

if os.environ.get("AS_GLOO") == "1":
    dist.Backend._plugins["GLOO"] = dist.Backend._plugins["LEANCOMM"]
    # As under its own name, the suite must not look for Gloo's events in the profiler.
    suite.PROFILING_SUPPORTED_BACKENDS.remove("gloo")


class TestSuite(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # Starting a new interpreter for each rank would take ten times as long as the tests.
        self._start_processes(torch.multiprocessing.get_context("fork").Process)
