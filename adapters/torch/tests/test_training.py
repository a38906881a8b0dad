"""PyTorch's own clients of a process group, against one process."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from checks import batch, check_trained, new_model, train, weights
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True, "bucket_cap_mb": 1e-4}])
def test_ddp(ranks, options):
    def body(rank):
        model = new_model()
        model[0].bias.data += rank
        check_trained(train(DistributedDataParallel(model, **options), rank, 3))

    ranks(3, body)


def test_ddp_with_hooks_and_zero(ranks):
    def body(rank):
        model = DistributedDataParallel(new_model())
        model.register_comm_hook(None, default_hooks.allreduce_hook)
        zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
        check_trained(train(model, rank, 2, zero))

        # Its callbacks make calls, and wait for them.
        model = DistributedDataParallel(new_model())
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        dist.all_gather_object(
            both := [0, 0], [it.tolist() for it in weights(train(model, rank, 2))]
        )
        assert both[0] == both[1] and state.compression_stats()[0] > 1

    ranks(2, body)


@pytest.mark.parametrize("shape", [(3,), (2, 2)])
def test_fsdp2_and_its_checkpoints(ranks, shape, tmp_path):
    size = torch.Size(shape).numel()

    def sharded():
        names = ("replicas", "shards")[-len(shape) :]
        model, mesh = new_model(), init_device_mesh("cpu", shape, mesh_dim_names=names)
        for module in [*model[::2], model]:
            fully_shard(module, mesh=mesh)
        return model

    def body(rank):
        check_trained(model := train(sharded(), rank, size))
        checkpoint.save(model.state_dict(), checkpoint_id=tmp_path / "saved")
        checkpoint.load((loaded := sharded()).state_dict(), checkpoint_id=tmp_path / "saved")
        check_trained(loaded)

    ranks(size, body)


def test_tensor_parallel_and_functional_collectives(ranks):
    def body(rank):
        mesh, plan = init_device_mesh("cpu", [2]), {"0": ColwiseParallel(), "2": RowwiseParallel()}
        check_trained(train(parallelize_module(new_model(), mesh, plan)))

        def sums(tensor):
            both = functional.all_reduce_coalesced([tensor, 2 * tensor], "sum", mesh)
            return functional.all_to_all_single(torch.cat(both), None, None, mesh) + 1

        for function in (sums, torch.compile(sums, backend="aot_eager", fullgraph=True)):
            assert function(torch.ones(1)).tolist() == [3 + 2 * rank] * 2
        dist.all_reduce(result := functional.all_reduce(torch.ones(1), "sum", mesh))
        assert result.item() == 4

    ranks(2, body)


def test_pipeline(ranks):
    def body(rank):
        whole, loss = new_model(), lambda output, target: (output - target).square().mean()
        part = copy.deepcopy([whole[:2], whole[2:]][rank])
        schedule = Schedule1F1B(PipelineStage(part, rank, 2, torch.device("cpu")), 4, loss)
        target = torch.ones(12, 1).double()
        schedule.step(batch(0)) if rank == 0 else schedule.step(target=target)
        loss(whole(batch(0)), target).backward()
        for name, parameter in part.named_parameters():
            torch.testing.assert_close(parameter.grad, whole.get_parameter(name).grad)

    ranks(2, body)
