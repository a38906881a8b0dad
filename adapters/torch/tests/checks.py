"""What the tests share with `whole_job.py`. Tensors are on the default device."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

LAYOUTS = {
    "contiguous": lambda tensor: tensor.clone(),
    "transposed": lambda tensor: tensor.t().contiguous().t(),
    "with gaps": lambda tensor: tensor.repeat_interleave(2, 1)[:, ::2],
}


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def check_all(rank, size, dtype, layout, rows, is_async):
    def of(owner, part=0):
        values = torch.arange(rows * 2).reshape(rows, 2) % 5 + 3 * owner + part
        return (values * (1 + 2j) if dtype.is_complex else values).to(dtype)

    def call(function, *arguments, **named):
        work = function(*arguments, async_op=is_async, **named)
        if is_async:
            work.wait()
            assert work.is_completed()

    def blank(blocks=1):
        return layout(torch.zeros(blocks * rows, 2, dtype=dtype))

    def total(part=0):
        return sum(of(owner, part) for owner in everyone)

    everyone, last = range(size), size - 1
    own, parts = layout(of(rank)), [layout(of(rank, part)) for part in range(size)]
    call(dist.all_reduce, tensor := layout(of(rank)))
    same(tensor, total())
    call(dist.reduce, tensor := layout(of(rank)), last)
    same(tensor, total() if rank == last else own)
    call(dist.broadcast, tensor := layout(of(rank)), last)
    same(tensor, of(last))
    call(dist.all_gather, outputs := [blank() for _ in everyone], own)
    same(outputs, [of(owner) for owner in everyone])
    call(dist.all_gather_into_tensor, tensor := blank(size), own)
    same(tensor, torch.cat(outputs))
    call(dist.gather, own, outputs := [blank() for _ in everyone] if rank == last else None, last)
    assert rank != last or torch.equal(torch.cat(outputs), tensor)
    call(dist.scatter, tensor := blank(), parts if rank == last else None, last)
    same(tensor, of(last, rank))
    call(dist.reduce_scatter, tensor := blank(), parts)
    same(tensor, total(rank))
    call(dist.reduce_scatter_tensor, tensor := blank(), layout(torch.cat(parts)))
    same(tensor, total(rank))
    call(dist.all_to_all, outputs := [blank() for _ in everyone], parts)
    same(outputs, [of(owner, rank) for owner in everyone])
    call(dist.all_to_all_single, tensor := blank(size), layout(torch.cat(parts)))
    same(tensor, torch.cat(outputs))
    send = dist.isend(own, (rank + 1) % size)
    dist.recv(tensor := blank(), (rank - 1) % size)
    send.wait()
    same(tensor, of((rank - 1) % size))
    ring = [
        (dist.irecv, tensor := blank(), (rank + 1) % size),
        (dist.isend, own, (rank - 1) % size),
    ]
    for work in dist.batch_isend_irecv([dist.P2POp(*message) for message in ring]):
        work.wait()
    same(tensor, of((rank + 1) % size))
    same([own, *parts], [of(rank), *(of(rank, part) for part in everyone)])


def new_model():
    torch.manual_seed(0)
    layers = [nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 7), nn.Tanh(), nn.Linear(7, 1)]
    return nn.Sequential(*layers).double()


def batch(step):
    return (torch.arange(60.0).double() ** 2 + step).sin().reshape(12, 5)


def train(model, rank=0, size=1, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    for step in range(6):
        optimizer.zero_grad()
        model(batch(step).chunk(size)[rank]).square().mean().backward()
        optimizer.step()
    return model


def weights(model):
    return [it.full_tensor() if isinstance(it, DTensor) else it for it in model.parameters()]


def check_trained(model):
    torch.testing.assert_close(weights(model), weights(train(new_model())), rtol=0, atol=1e-10)
