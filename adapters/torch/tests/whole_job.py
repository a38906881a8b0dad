"""A job as a user starts it, without importing leancomm. The argument is "cpu" or "cuda"."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from checks import LAYOUTS, check_all, check_trained, new_model, train
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

device = sys.argv[1]
dist.init_process_group("leancomm", timeout=timedelta(seconds=60))
rank, size, local_rank = dist.get_rank(), dist.get_world_size(), int(os.environ["LOCAL_RANK"])
if device == "cuda":
    torch.cuda.set_device(local_rank % torch.cuda.device_count())
torch.set_default_device(device)

for dtype in (torch.int64, torch.bfloat16, torch.complex64):
    for layout in LAYOUTS.values():
        for rows, is_async in [(3, False), (0, True), (1 << 17, True)]:
            check_all(rank, size, dtype, layout, rows, is_async)
print(f"rank {rank}: the collectives are right")

# The batch of 12 must be shared evenly.
if 12 % size == 0:
    check_trained(train(DistributedDataParallel(new_model()), rank, size))
    check_trained(
        train(fully_shard(new_model(), mesh=init_device_mesh(device, [size])), rank, size)
    )
    print(f"rank {rank}: DDP and FSDP2 train as one process does")
dist.destroy_process_group()
