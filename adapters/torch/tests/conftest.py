"""Running a test's body on several ranks."""

import multiprocessing
import os
import sys
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist


@pytest.fixture
def ranks(tmp_path):
    """`ranks(3, body)` calls `body(rank)` in three processes that are in one group."""

    def run(size, body, backend="leancomm", exits=None, env=lambda rank: {}):
        store = tmp_path / f"store-{len(list(tmp_path.glob('store-*')))}"

        def main(rank):
            try:
                os.environ.update(env(rank))
                torch.set_num_threads(1)
                if backend:
                    timeout = timedelta(seconds=60)
                    dist.init_process_group(backend, f"file://{store}", timeout, size, rank)
                body(rank)
                if dist.is_initialized():
                    dist.destroy_process_group()
            except BaseException:
                traceback.print_exc()
                sys.exit(1)

        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=main, args=[rank]) for rank in range(size)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(90)
            process.kill()
        assert [process.exitcode for process in processes] == (exits or [0] * size)

    return run
