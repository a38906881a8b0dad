"""Making and ending groups."""

import os
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist


def summed(value, group=None):
    dist.all_reduce(tensor := torch.tensor(value), group=group)
    return tensor.item()


def test_a_further_group_takes_no_descriptor_and_no_key_of_the_store(ranks):
    def body(rank):
        def resources():
            keys = dist.distributed_c10d._get_default_store().num_keys()
            return len(os.listdir("/proc/self/fd")), keys

        dist.barrier()
        before = resources()
        for members in [[0, 2], [1], [0, 1, 2]] * 10:
            group = dist.new_group(members)
            if rank in members:
                assert summed(rank, group) == sum(members)
        assert resources() == before
        dist.barrier()

    ranks(3, body)


def test_groups_beside_gloo(ranks):
    def body(rank):
        for members in ([1, 2], [0, 1, 2], [0, 2]):
            group = dist.new_group(members, backend="leancomm")
            if rank in members:
                assert (dist.get_backend(group), summed(rank, group)) == ("leancomm", sum(members))

    ranks(3, body, backend="gloo")


@pytest.mark.parametrize("backend", ["LeanComm", "cpu:leancomm", "cpu:leancomm,cuda:gloo"])
def test_ways_to_name_it(ranks, backend):
    def body(rank):
        dist.barrier()
        assert summed(rank + 1) == 3
        with pytest.raises(dist.DistBackendError, match="leancomm: Mismatch"):
            dist.all_reduce(torch.ones(1 + rank))

    if "gloo" in backend and torch.__version__ < "2.14":
        pytest.skip("an older PyTorch cannot share a group with a back end in Python")
    ranks(2, body, backend=backend)


def test_a_store_may_hold_what_an_earlier_start_has_left(ranks, tmp_path):
    def body(rank):
        store = dist.FileStore(str(tmp_path / "kept"))
        for start in range(4):
            if rank == start % 2:
                with pytest.raises(dist.DistStoreError, match="Timeout") as caught:
                    from leancomm._rendezvous import from_store

                    prefixed = dist.PrefixStore("cpu/", dist.PrefixStore("0/", store))
                    from_store(prefixed, rank, [0, 1], timedelta(seconds=0.1))
                assert caught.value.ranks == [1 - rank]
                store.set(f"has failed {start}", "")
            store.wait([f"has failed {start}"])
            dist.init_process_group("leancomm", store=store, rank=rank, world_size=2)
            assert summed(1) == 2
            dist.destroy_process_group()

    ranks(2, body, backend=None)


def test_destroying_ends_queued_calls_first(ranks):
    def body(rank):
        group = dist.new_group()
        work = dist.all_reduce(tensor := torch.ones(1000, 1000).t(), group=group, async_op=True)
        unmatched = [dist.irecv(torch.ones(1), source, group) for source in (1 - rank, None)]
        future = work.get_future()
        dist.destroy_process_group(group)
        assert future.done() and tensor.unique().item() == 2
        for receive in unmatched:
            with pytest.raises(dist.DistError):
                receive.wait()
        assert summed(1) == 2

    ranks(2, body)


def test_other_threads_run_during_a_wait_and_forked_loaders_are_harmless(ranks):
    def body(rank):
        other = dist.new_group()
        # Each rank's main thread waits for what only the peer's second thread does.
        groups = [other, None] if rank else [None, other]
        thread = threading.Timer(0.1, summed, [1, groups[0]])
        thread.start()
        assert summed(1, groups[1]) == 2
        thread.join()
        loader = torch.utils.data.DataLoader(
            range(8), num_workers=2, multiprocessing_context="fork"
        )
        assert [summed(sample.item()) for sample in loader] == list(range(0, 16, 2))

    ranks(2, body)
