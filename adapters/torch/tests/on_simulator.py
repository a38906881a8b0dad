"""The native calls behind CUDA tensors, with ctypes in PyTorch's place. It needs ci/simulated."""

import ctypes
from ctypes import byref, c_size_t, c_void_p
from datetime import timedelta

from leancomm._native import Manager

driver, timeout, nothing = ctypes.CDLL("libcuda.so.1"), timedelta(seconds=60), (0, 0, "uint8")
Vector = ctypes.c_float * 100_000
BYTES = c_size_t(ctypes.sizeof(Vector))


def call(name, *arguments):
    assert getattr(driver, name)(*arguments) == 0, name


def make(name, *arguments):
    call(name, byref(handle := c_void_p()), *arguments)
    return handle


def filled(value, stream):
    pointer = make("cuMemAlloc_v2", BYTES)
    call("cuMemcpyHtoDAsync_v2", pointer, Vector(*[value] * len(Vector())), BYTES, stream)
    return pointer.value, BYTES.value, "float32"


def values(span, stream):
    call("cuMemcpyDtoHAsync_v2", vector := Vector(), c_void_p(span[0]), BYTES, stream)
    call("cuStreamSynchronize", stream)
    return set(vector)


manager = Manager(timeout, None)
rank = manager.position()[0]
context = manager.create("group 0 cuda", rank, [0, 1], timeout)
call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", rank))
current = make("cuStreamCreate", 1)
sending, receiving = (c_void_p(context.new_stream()) for _ in range(2))
own, sent, received = filled(rank + 1, current), filled(rank + 5, sending), filled(0, receiving)

# An open receive holds up neither a collective nor the send that the peer needs.
context.post_on_gpu(False, received, 1 - rank, 7, receiving.value)
context.queue_on_gpu("", [("allreduce", nothing, own, "AVG", 0, None)], current.value)
assert values(own, current) == {1.5}
context.post_on_gpu(True, sent, 1 - rank, 7, sending.value)
assert values(received, receiving) == {6 - rank}

# As a collective on lists.
call("cuStreamSynchronize", sending)
steps = [("broadcast", nothing, nothing, "SUM", 0, None), ("recv", nothing, own, "SUM", 0, None)]
if rank == 0:
    steps += [
        ("send", span, nothing, "SUM", peer, None) for peer, span in enumerate([sent, received])
    ]
context.queue_on_gpu("scatter", steps, current.value)
assert values(own, current) == {5 + rank}
context.barrier()
context.check()

# The stream goes on after a failure, which only the context shows.
steps = [("allreduce", nothing, own, ["SUM", "MAX"][rank], 0, None)]
try:
    context.queue_on_gpu("", steps, current.value)
    while True:
        context.check()
except RuntimeError as error:
    assert error.kind == "Mismatch", error
print(f"rank {rank}: the simulated GPU's results are right")
