"""Whole jobs, under each launcher and beside the `leancomm` command. ci/torch sets the variables."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
COMMAND = os.environ.get("LEANCOMM_COMMAND")
needs_command = pytest.mark.skipif(not COMMAND, reason="needs LEANCOMM_COMMAND")
LAUNCHERS = {
    "torchrun": [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--no-python",
    ],
    "mpirun": ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", "2"],
    "leancomm": [COMMAND, "run", "-n", "2", "--"],
}


def output_of(*command, **variables):
    options = {"text": True, "timeout": 300, "env": os.environ | variables}
    return subprocess.check_output(command, stdin=subprocess.DEVNULL, **options)


@pytest.mark.parametrize(
    "name", ["torchrun", "mpirun", pytest.param("leancomm", marks=needs_command)]
)
def test_the_name_alone_starts_a_job(name):
    output = output_of(*LAUNCHERS[name], sys.executable, HERE / "whole_job.py", "cpu")
    assert output.count("train as one process does") == 2


@needs_command
def test_status_and_traces(ranks, tmp_path):
    import torch
    import torch.distributed as dist

    def body(rank):
        if rank == 1:
            # Until rank 0 shows as waiting, or its deadline ends the test.
            while "allreduce(sum, 123 x f32)" not in output_of(COMMAND, "status", str(os.getpid())):
                pass
        dist.all_reduce(torch.ones(123))
        dist.barrier()

    ranks(2, body, env=lambda rank: {"LEANCOMM_TRACE": str(tmp_path / "traces")})
    summary = output_of(COMMAND, "trace", tmp_path / "traces")
    assert all(word in summary for word in ['"group 0"', "allreduce", "barrier"])


@needs_command
@pytest.mark.skipif("SIM_LIBRARY" not in os.environ, reason="needs SIM_LIBRARY")
def test_the_native_calls_on_simulated_gpus():
    job = [*LAUNCHERS["leancomm"], sys.executable, HERE / "on_simulator.py"]
    assert output_of(HERE.parents[2] / "ci/simulated", *job).count("are right") == 2
