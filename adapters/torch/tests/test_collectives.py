"""Every call on every type and layout, against PyTorch's own arithmetic."""

import itertools

import pytest
import torch
import torch.distributed as dist
from checks import LAYOUTS, check_all, same
from torch.distributed import ReduceOp

NUMBERS = "int8 int16 int32 int64 uint8 float16 bfloat16 float32 float64 complex64 complex128"
ALL_TYPES = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}


@pytest.mark.parametrize("hosts", ["aa", "aab"])
def test_every_call_on_every_type_and_layout(ranks, hosts):
    def body(rank):
        layouts = list(LAYOUTS.values())
        for case, (name, at) in enumerate(itertools.product(NUMBERS.split(), range(len(layouts)))):
            # The ranks need not have the same layout, or all wait at once.
            layout, is_async = layouts[(at + rank) % len(layouts)], (case // 3 + rank) % 2 == 0
            rows = [3, 0, 20_000][(case + case // 3) % 3]
            check_all(rank, len(hosts), getattr(torch, name), layout, rows, is_async)

    where = {"LEANCOMM_IFNAME": "lo"}
    ranks(len(hosts), body, env=lambda rank: where | {"_LEANCOMM_HOST": hosts[rank]})


def test_any_other_type_keeps_its_bits(ranks):
    def body(rank):
        for dtype in sorted(ALL_TYPES, key=str):
            if str(dtype).startswith("torch.q"):
                continue
            bits = [
                (torch.arange(32) + owner) % (2 if dtype is torch.bool else 256) for owner in (0, 1)
            ]
            bits = [own.to(torch.uint8) for own in bits]
            joined = torch.zeros(64, dtype=torch.uint8)
            dist.group.WORLD._allgather_base(joined.view(dtype), bits[rank].view(dtype)).wait()
            same(joined, torch.cat(bits))

    ranks(2, body)


def test_ops(ranks):
    cases = [
        (ReduceOp.AVG, [1.0, 2.0, 6.0], 3.0),
        (ReduceOp.AVG, [3j, 3 + 0j, 0j], 1 + 1j),
        (ReduceOp.PRODUCT, [2, 3, 4], 24),
        (ReduceOp.MIN, [2, -3, 4], -3),
        (ReduceOp.MAX, [2.0, -3.0, 4.0], 4.0),
        (ReduceOp.BAND, [7, 6, 12], 4),
        (ReduceOp.BOR, [1, 2, 8], 11),
        (ReduceOp.BXOR, [1, 3, 8], 10),
        (ReduceOp.SUM, [True, True, False], True),
        (ReduceOp.PRODUCT, [True, True, False], False),
        (ReduceOp.BXOR, [True, True, False], False),
    ]

    def body(rank):
        for op, values, expected in cases:
            dist.all_reduce(tensor := torch.tensor(values[rank]), op)
            same(tensor, torch.tensor(expected))
        dist.all_reduce(tensor := torch.tensor(1.5).to(torch.float8_e4m3fn))
        assert tensor.float() == 4.5
        # Only one rank's memory holds the conjugates.
        tensor = torch.tensor(-1j).conj() if rank == 0 else torch.tensor(1j)
        dist.group.WORLD.allreduce(tensor).wait()
        assert tensor == 3j

    ranks(3, body)


def test_uneven_and_overlapping_tensors(ranks):
    def body(rank):
        outputs = [torch.zeros(owner) for owner in range(3)]
        dist.all_gather(outputs, torch.full([rank], float(rank)))
        assert torch.cat(outputs).tolist() == [1, 2, 2]
        dist.reduce_scatter(outputs[rank], outputs)
        assert outputs[rank].tolist() == [3 * rank] * rank
        received, sent = torch.zeros(3 * rank, 2), torch.arange(6.0).reshape(3, 2) + 10 * rank
        dist.all_to_all_single(received, sent, [rank] * 3, [0, 1, 2])
        assert received[:, 0].tolist() == [[], [0, 10, 20], [2, 4, 12, 14, 22, 24]][rank]

        whole = torch.arange(6.0) + 10 * rank
        dist.all_gather_into_tensor(whole, whole[2 * rank : 2 * rank + 2])
        assert whole.tolist() == [0, 1, 12, 13, 24, 25]
        dist.reduce_scatter_tensor(whole[:2], whole)
        assert whole.tolist() == [[0, 3], [36, 39], [72, 75]][rank] + [12, 13, 24, 25]
        dist.all_to_all_single(whole := torch.arange(3) + 10 * rank, whole)
        assert whole.tolist() == [rank, 10 + rank, 20 + rank]
        large = torch.ones(20_000)
        dist.reduce_scatter(large, [large] * 3)
        assert large.unique().tolist() == [3]

    ranks(3, body)


def test_contiguous_tensors_are_not_copied_and_autograd_sees_no_change(ranks):
    def body(rank):
        weight, pair = torch.ones(4, 50_000, requires_grad=True), torch.ones(2, 4, 50_000)
        with torch.profiler.profile(profile_memory=True) as profile:
            dist.all_reduce(weight)
            dist.broadcast(weight, 0, async_op=True).wait()
            dist.all_gather(list(pair), weight)
            dist.all_gather_into_tensor(pair, weight)
            dist.reduce_scatter(weight, list(pair))
        assert max(event.cpu_memory_usage for event in profile.events()) < 1000
        assert "leancomm:all_reduce" in {event.name for event in profile.events()}
        dist.all_reduce(weight.t())
        with torch.inference_mode():
            frozen = torch.ones(2, 3).t()
        dist.all_reduce(frozen, async_op=True).wait()
        assert (weight._version, weight.unique().item(), frozen.unique().item()) == (0, 8, 2)

    ranks(2, body)


def test_futures_and_barriers_cover_the_copies(ranks):
    def body(rank):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        first = dist.all_reduce(torch.ones(2, 3).t(), async_op=True)
        assert first.get_future().then(again).wait().unique().item() == 4
        # Rank 0's callback is in place before rank 1 lets the first call end.
        store = dist.distributed_c10d._get_default_store()
        if rank == 1:
            store.wait(["has a callback"])
        one, other = (dist.all_reduce(torch.ones(1), async_op=True).get_future() for _ in range(2))
        waiting = one.then(lambda _: other.wait()[0])
        store.set("has a callback", "")
        assert waiting.wait().item() == 2
        dist.all_reduce(unwaited := torch.ones(2, 3).t(), async_op=True)
        dist.barrier()
        assert unwaited.unique().item() == 2

    ranks(2, body)


def test_coalesced_object_and_direct_calls(ranks):
    def body(rank):
        tensors = [torch.ones(3), torch.ones(2, dtype=torch.int64)]
        with dist._coalescing_manager(async_ops=True) as manager:
            for tensor in tensors:
                dist.all_reduce(tensor)
        manager.wait()
        assert [tensor.tolist() for tensor in tensors] == [[2] * 3, [2] * 2]
        dist.all_gather_object(objects := [None, None], {"rank": "ü" * rank})
        assert objects == [{"rank": ""}, {"rank": "ü"}]

        group, tensor = dist.group.WORLD, torch.tensor([rank + 1.0])
        group.broadcast(tensor, root=1).wait()
        group.allreduce(tensor).wait()
        group.allreduce([tensor], ReduceOp.PRODUCT).wait()
        group.reduce(tensor, 0, op=ReduceOp.SUM).wait()
        group.barrier().wait()
        assert tensor.item() == [32, 16][rank]

    ranks(2, body)


def test_tags_and_any_source(ranks):
    def body(rank):
        if rank > 0:
            sends = [dist.isend(torch.full([9000], 10 * tag + rank), 0, tag=tag) for tag in (0, 7)]
            dist.gather(torch.tensor([rank]), None, 0)
            for send in sends:
                send.wait()
            return
        tensors = [torch.zeros(9000, dtype=torch.int64) for _ in range(4)]
        receives = [dist.irecv(tensor, tag=7) for tensor in tensors[:2]]
        dist.gather(torch.tensor([0]), gathered := list(torch.zeros(3, 1, dtype=torch.int64)), 0)
        sources = [receive._source_rank() for receive in receives] + [dist.recv(tensors[2])]
        sources.append(dist.recv(tensors[3], 3 - sources[2]))
        assert sorted(sources) == [1, 1, 2, 2] and gathered == [0, 1, 2]
        expected = [10 * tag + source for tag, source in zip([7, 7, 0, 0], sources)]
        assert [tensor.unique().item() for tensor in tensors] == expected

    ranks(3, body)
