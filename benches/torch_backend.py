"""Times torch.distributed on leancomm beside Gloo, in alternating batches in the same processes.

    leancomm run -n 2 -- python benches/torch_backend.py [--pairs N] [--largest BYTES] [CASE...]

With --device cuda the peer is PyTorch's NCCL group. `ci/torch bench` runs it.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

# A call on a group, and a check of its result.
Case = tuple[Callable[[dist.ProcessGroup], object], Callable[[], bool]]
NAMES = """all_reduce broadcast reduce all_gather all_gather_into_tensor gather scatter reduce_scatter
reduce_scatter_tensor all_to_all all_to_all_single barrier async_all_reduce send_recv""".split()


def make_case(name: str, size: int) -> Case:
    """`size` is the larger tensor's bytes. All elements of rank r start as r + 1."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    block, total = max(size // 4 // ranks, 1), ranks * (ranks + 1) / 2
    whole = torch.full([block * ranks], rank + 1.0)
    part, result = whole[:block].clone(), torch.zeros_like(whole)
    blocks, results = list(whole.chunk(ranks)), list(result.chunk(ranks))

    def is_joined() -> bool:
        return all(bool((got == at + 1).all()) for at, got in enumerate(results))

    def holds(tensor: torch.Tensor, value: float) -> Callable[[], bool]:
        return lambda: bool((tensor == value).all())

    def on_root(check: Callable[[], bool]) -> Callable[[], bool]:
        return lambda: rank != 0 or check()

    def send_recv(group: dist.ProcessGroup) -> None:
        send = dist.isend(whole, (rank + 1) % ranks, group)
        dist.recv(result, (rank - 1) % ranks, group)
        send.wait()

    gathered, scattered = (results, blocks) if rank == 0 else (None, None)
    cases: dict[str, Case] = {
        "all_reduce": (lambda it: dist.all_reduce(whole, group=it), holds(whole, total)),
        "broadcast": (lambda it: dist.broadcast(whole, 0, it), holds(whole, 1)),
        "reduce": (lambda it: dist.reduce(whole, 0, group=it), on_root(holds(whole, total))),
        "all_gather": (lambda it: dist.all_gather(results, part, it), is_joined),
        "all_gather_into_tensor": (
            lambda it: dist.all_gather_into_tensor(result, part, it),
            is_joined,
        ),
        "gather": (lambda it: dist.gather(part, gathered, 0, it), on_root(is_joined)),
        "scatter": (lambda it: dist.scatter(part, scattered, 0, it), holds(part, 1)),
        "reduce_scatter": (
            lambda it: dist.reduce_scatter(part, blocks, group=it),
            holds(part, total),
        ),
        "reduce_scatter_tensor": (
            lambda it: dist.reduce_scatter_tensor(part, whole, group=it),
            holds(part, total),
        ),
        "all_to_all": (lambda it: dist.all_to_all(results, blocks, it), is_joined),
        "all_to_all_single": (
            lambda it: dist.all_to_all_single(result, whole, group=it),
            is_joined,
        ),
        "barrier": (lambda it: dist.barrier(it), lambda: True),
        "async_all_reduce": (
            lambda it: dist.all_reduce(whole, group=it, async_op=True).wait(),
            holds(whole, total),
        ),
        "send_recv": (send_recv, holds(result, (rank - 1) % ranks + 1)),
    }
    return cases[name]


def seconds_each(call: Callable[[], object], calls: int) -> float:
    """On the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    slowest = torch.tensor(time.perf_counter() - start, device="cpu")
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest) / calls


def compare(calls: list[Callable[[], object]], pairs: int) -> tuple[float, float, float]:
    """The medians of our time, the peer's, and the peer's over ours."""
    counts = [max(1, min(1000, int(0.02 / seconds_each(call, 2)))) for call in calls]
    times = [[seconds_each(*batch) for batch in zip(calls, counts)] for _ in range(pairs)]
    ours, theirs = (statistics.median(column) for column in zip(*times))
    return ours, theirs, statistics.median(theirs / ours for ours, theirs in times)


def time_collective(name: str, groups: list[dist.ProcessGroup], largest: int, pairs: int) -> str:
    rows = []
    for size in (
        [8] if name == "barrier" else [8 << 2 * at for at in range(13) if 8 << 2 * at <= largest]
    ):
        for group in groups:
            call, check = make_case(name, size)
            call(group)
            if not check():
                raise RuntimeError(f"{name} of {size} bytes is wrong on {dist.get_backend(group)}")
        ours, theirs, ratio = compare([partial(call, group) for group in groups], pairs)
        rows.append((ratio, size, ours, theirs))
        if dist.get_rank() == 0:
            print(f"# {name} {size:>9} B {1e6 * ours:>9.1f} us {1e6 * theirs:>9.1f} us {ratio:.2f}")
    (worst, size, *_), mean = min(rows), statistics.geometric_mean(row[0] for row in rows)
    return f"{name:<23}{1e6 * rows[0][2]:>9.1f}{1e6 * rows[0][3]:>9.0f}{mean:>8.1f}{worst:>8.2f} at {size} B"


def time_ddp(groups: list[dist.ProcessGroup], pairs: int) -> str:
    def trainer(group: dist.ProcessGroup) -> tuple[Callable[[], object], torch.nn.Module]:
        torch.manual_seed(0)
        layers = [part for _ in range(8) for part in (torch.nn.Linear(1024, 1024), torch.nn.ReLU())]
        model = DistributedDataParallel(torch.nn.Sequential(*layers), process_group=group)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        batch = torch.randn(64, 1024) + dist.get_rank()

        def step() -> None:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

        for _ in range(3):
            step()
        return step, model

    steps, models = zip(*map(trainer, groups))
    torch.testing.assert_close(*(list(model.parameters()) for model in models))
    ours, theirs, ratio = compare(list(steps), 3 * pairs)
    return f"a DDP step: {1e3 * ours:.1f} ms, the peer {1e3 * theirs:.1f} ms, {ratio:.2f} times as long"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*NAMES, "ddp"], help=" ".join([*NAMES, "ddp"]))
    parser.add_argument("--pairs", type=int, default=7)
    parser.add_argument("--largest", type=int, default=128 << 20)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    if unknown := set(options.cases) - {*NAMES, "ddp"}:
        parser.error(f"there is no case {unknown.pop()}")
    torch.set_num_threads(1)
    dist.init_process_group("leancomm")
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    groups = [
        dist.new_group(),
        dist.new_group(backend="gloo" if options.device == "cpu" else "nccl"),
    ]
    torch.set_default_device(None if options.device == "cpu" else "cuda")
    lines = [f"{'':<23}{'8 B, us':>9}{'peer':>9}{'mean':>8}{'worst':>8}"]
    for name in options.cases:
        if name == "ddp":
            lines.append(time_ddp(groups, options.pairs))
        else:
            lines.append(time_collective(name, groups, options.largest, options.pairs))
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
