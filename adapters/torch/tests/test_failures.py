"""Bad input, ranks that disagree, die or are absent, and Ctrl-C."""

import os
import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel


def blames(kind, ranks, text, call):
    with pytest.raises(kind, match=text) as caught:
        call()
    assert caught.value.ranks == ranks


def test_what_is_not_supported_is_refused_by_name(ranks):
    def body(rank):
        ones, freed, pair = torch.ones(4), torch.ones(4)[1:], [torch.ones(4), torch.ones(4)]
        freed.untyped_storage().resize_(0)
        spread = distribute_tensor(ones, init_device_mesh("cpu", [2]))
        reduce = dist.group.WORLD.allreduce
        cases = [
            ("sparse_coo", lambda: dist.all_reduce(ones.to_sparse())),
            ("sparse_csr", lambda: dist.broadcast(ones.reshape(2, 2).to_sparse_csr(), 0)),
            ("device meta", lambda: dist.all_reduce(ones.to("meta"))),
            ("DTensor", lambda: reduce([spread])),
            ("quantized", lambda: reduce(torch.quantize_per_tensor(ones, 1, 0, torch.qint8))),
            ("float8_e5m2fnuz", lambda: dist.all_reduce(ones.to(torch.float8_e5m2fnuz))),
            ("MAX of torch.complex64", lambda: reduce(ones * 1j, dist.ReduceOp.MAX)),
            ("PREMUL_SUM", lambda: dist.all_reduce(ones, dist._make_nccl_premul_sum(2.0))),
            ("2 tensors", lambda: reduce(pair)),
        ]
        for text, call in cases:
            with pytest.raises(NotImplementedError, match=text):
                call()
        cases = [
            ("floating point only", lambda: dist.all_reduce(ones.int(), dist.ReduceOp.AVG)),
            ("freed", lambda: dist.all_reduce(freed)),
            ("expanded", lambda: dist.all_reduce(ones.expand(2, 4))),
            ("needs 8", lambda: dist.all_gather_into_tensor(torch.ones(7), ones)),
            ("has 1 tensors", lambda: dist.all_gather(pair[:1], ones)),
            ("torch.float64", lambda: dist.all_gather_into_tensor(torch.ones(8).double(), ones)),
            ("cannot be split", lambda: dist.all_to_all_single(*pair, [1, 1], [2, 2])),
            ("no rank 2", lambda: dist.group.WORLD.broadcast(ones, 2)),
            ("the tag is -1", lambda: dist.send(ones, 1 - rank, tag=-1)),
        ]
        for text, call in cases:
            with pytest.raises(ValueError, match=text):
                call()
        dist.all_reduce(ones)
        assert ones.tolist() == [2] * 4

    ranks(2, body)


def test_a_rank_that_differs_is_named(ranks):
    def body(rank):
        ones, is_odd = torch.ones(4), rank == 1

        def refused_on_one_rank(group):
            if is_odd:
                with pytest.raises(NotImplementedError):
                    dist.all_reduce(ones.to_sparse(), group=group)
            dist.all_reduce(ones, group=group)

        def gather(group):
            root = 2 if is_odd else 0
            dist.gather(ones, [ones.clone()] * 3 if rank == root else None, root, group)

        cases = [
            (
                "3 x f32",
                lambda it: dist.all_reduce(ones[int(is_odd) :], group=it, async_op=True).wait(),
            ),
            (" barrier", lambda it: dist.barrier(it) if is_odd else dist.broadcast(ones, 0, it)),
            ("gather", gather),
            ("only some ranks had a call refused", refused_on_one_rank),
        ]
        for text, call in cases:
            blames(dist.DistBackendError, [1], text, lambda call=call: call(dist.new_group()))

    ranks(3, body)


def test_an_absent_rank_is_named(ranks):
    def body(rank):
        short, ones = timedelta(seconds=0.3), torch.ones(1)
        groups = [dist.new_group(timeout=short) for _ in range(3)] + [
            dist.new_group() for _ in range(3)
        ]
        if rank == 0:
            late = dist.irecv(torch.ones(1), 2, groups[5])
            with pytest.raises(dist.DistBackendError, match="from rank 2 is still open"):
                late.wait(short)
            groups[3].set_timeout(short)
            for text, call in [
                ("the group's timeout sets", lambda: dist.all_reduce(ones, group=groups[0])),
                ("waited 300ms", lambda: dist.barrier(groups[1], async_op=True).wait()),
                ("waited 300ms", lambda: dist.all_reduce(ones, group=groups[3])),
                ("Ranks 1, 2 failed", lambda: groups[4].monitored_barrier(short, True)),
            ]:
                blames(dist.DistBackendError, [1, 2], text, call)
            blames(dist.DistBackendError, [2], "Timeout", lambda: dist.recv(ones, 2, groups[2]))
            dist.distributed_c10d._get_default_store().set("done", "")
            late.wait()
        dist.distributed_c10d._get_default_store().wait(["done"])
        if rank == 2:
            dist.send(ones, 0, groups[5])

    ranks(3, body)


@pytest.mark.parametrize("absent", range(4))
def test_a_barrier_waits_for_every_rank_of_every_host(ranks, absent):
    def body(rank):
        group = dist.new_group(timeout=timedelta(seconds=0.5))
        dist.barrier()
        if rank != absent:
            blames(dist.DistBackendError, [absent], "Timeout", lambda: dist.barrier(group))
        dist.barrier()

    ranks(4, body, env=lambda rank: {"LEANCOMM_IFNAME": "lo", "_LEANCOMM_HOST": "aabb"[rank]})


def test_a_dead_rank_is_named_even_through_ddp(ranks):
    def body(rank):
        other, model = dist.new_group(), DistributedDataParallel(torch.nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        dist.barrier()
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        blames(dist.DistNetworkError, [2], "rank 2", lambda: dist.barrier(other))
        with pytest.raises(RuntimeError, match="PeerLost.*rank 2"):
            loss.backward()

    ranks(3, body, exits=[0, 0, -signal.SIGKILL])


def test_an_abort_ends_all_waits(ranks):
    def body(rank):
        group = dist.new_group()
        if rank == 0:
            threading.Timer(0.1, dist.distributed_c10d._abort_process_group, [group]).start()
        blames(
            dist.DistBackendError, [0], "Aborted", lambda: dist.recv(torch.ones(1), 1 - rank, group)
        )

    ranks(2, body)


def test_ctrl_c_ends_a_wait_unless_the_program_handles_it(ranks):
    def body(rank):
        def wait_for_future(group):
            # PyTorch takes Python's exception for its own if it comes while it reads the error.
            with pytest.raises(RuntimeError, match="Aborted|KeyboardInterrupt"):
                dist.barrier(group, async_op=True).get_future().wait()
            raise KeyboardInterrupt

        ones = torch.ones(1)
        waits = [
            lambda group: dist.all_reduce(ones, group=group),
            lambda group: dist.barrier(group, async_op=True).wait(),
            wait_for_future,
            lambda group: dist.irecv(ones, 1, group).wait(timedelta(minutes=9)),
            lambda group: dist.recv(ones, group=group),
            lambda group: dist.new_group([0, 1], use_local_synchronization=True),
        ]
        for wait in waits:
            group = dist.new_group()
            if rank == 0:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
                with pytest.raises(KeyboardInterrupt):
                    wait(group)

        signals = []
        signal.signal(signal.SIGINT, lambda number, frame: signals.append(number))
        dist.all_gather_object(pids := [0, 0], os.getpid())
        if rank == 1:
            for action in (lambda: os.kill(pids[0], signal.SIGINT), lambda: None):
                (timer := threading.Timer(0.2, action)).start()
                timer.join()
        dist.all_reduce(ones)
        assert (ones.item(), len(signals)) == (2, 1 - rank)

    ranks(2, body)


def test_a_receive_from_any_rank_has_no_deadline_until_it_is_waited_for(ranks):
    def body(rank):
        group, large = dist.new_group(timeout=timedelta(seconds=0.2)), torch.zeros(1 << 20)
        receive = dist.irecv(large, group=group)
        (timer := threading.Timer(0.6, lambda: None)).start()
        timer.join()
        group.set_timeout(timedelta(seconds=60))
        # It ends only if the peer's receive is posted while the peer is in its own send.
        dist.send(torch.ones(1 << 20), 1 - rank, group)
        assert (receive._source_rank(), large.sum().item()) == (1 - rank, 1 << 20)

    ranks(2, body)


def test_a_rank_that_fails_with_an_open_call_still_leaves(ranks):
    def body(rank):
        if rank == 1:
            with pytest.raises(dist.DistError) as caught:
                dist.recv(torch.ones(1), 0)
            assert (caught.value.ranks, caught.value.kind != "Timeout") == ([0], True)
            return
        dist.all_reduce(torch.ones(1), async_op=True)
        try:
            raise OSError("a mistake of the program")
        except OSError:
            dist.destroy_process_group()

    ranks(2, body)


def test_a_group_within_a_gloo_job_blames_the_jobs_ranks(ranks):
    def body(rank):
        group = dist.new_group([1, 2], timedelta(seconds=0.2), "leancomm")
        if rank == 1:
            blames(dist.DistBackendError, [2], "has the ranks 1, 2", lambda: dist.barrier(group))
        dist.barrier()

    ranks(3, body, backend="gloo")


def test_a_world_size_without_a_rank_is_refused(ranks):
    def body(rank):
        with pytest.raises(ValueError, match="should be 4, but the launcher's is 1"):
            dist.init_process_group("leancomm", world_size=4)

    ranks(1, body, backend=None)
