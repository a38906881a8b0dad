"""Times PyTorch's all_reduce on Gloo, as `versus` times leancomm's. Run it under `leancomm run`.

For each size it prints the microseconds per call: the slowest rank's, and the median over the
batches. That includes Python's and PyTorch's own cost, as it does for their users.
"""

import argparse
import os
import statistics
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

BATCHES = 7
BATCH_SECONDS = 0.02


def elements(rank: int, count: int) -> torch.Tensor:
    """Small whole numbers, so that every order of summing gives the same result."""
    return ((torch.arange(count) + 7 * rank) % 251).float()


def check(data: torch.Tensor) -> None:
    """Runs one call on fresh data, and compares the result."""
    count = len(data)
    data.copy_(elements(dist.get_rank(), count))
    dist.all_reduce(data)
    ranks = range(dist.get_world_size())
    period = torch.stack([elements(rank, 251) for rank in ranks]).sum(0)
    if not torch.equal(data, period.repeat(count // 251 + 1)[:count]):
        raise SystemExit(f"the sum of {count} is wrong on rank {dist.get_rank()}")


def batch(data: torch.Tensor, calls: int) -> float:
    """The slowest rank's seconds per call."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(data)
    slowest = torch.tensor([(time.perf_counter() - start) / calls])
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest)


def measure(size: int) -> float:
    """Seconds per call for `size` bytes."""
    data = torch.empty(size // 4)
    check(data)
    calls = max(2, int(BATCH_SECONDS / batch(data, 2)))
    seconds = statistics.median(batch(data, calls) for _ in range(BATCHES))
    check(data)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path, help="a new file for the rendezvous")
    parser.add_argument("sizes", type=int, nargs="+", help="in bytes")
    arguments = parser.parse_args()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # A file, because PyTorch's TCP store listens on every interface.
    store = dist.FileStore(str(arguments.store), ranks)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=30)
    )
    if rank == 0:
        print(f"# {ranks} ranks; Gloo of PyTorch {torch.__version__}; case, bytes, us")
    for size in arguments.sizes:
        seconds = measure(size)
        if rank == 0:
            print(f"allreduce {size:>10} {seconds * 1e6:>10.1f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
