"""One call's tensors, as the memory that leancomm works on."""

from __future__ import annotations

from bisect import bisect, insort
from typing import TYPE_CHECKING

import torch
from torch import Tensor, strided

from ._errors import unsupported

if TYPE_CHECKING:
    from ._native import Span, Step

_REAL = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float8_e4m3fn float8_e5m2 \
bfloat16 float16 float32 float64".split()
# What each type travels as. Any other travels as bytes, and cannot be reduced.
_TYPES = {getattr(torch, name): name for name in _REAL} | {
    torch.complex32: "float16",
    torch.complex64: "float32",
    torch.complex128: "float64",
}
_NUMBERS = {getattr(torch, name) for name in _REAL} - {torch.bool}
_BOOL_OPS = {"SUM": "MAX", "PRODUCT": "MIN"}
NOTHING: Span = (0, 0, "uint8")


def _checked(tensor: Tensor) -> Tensor:
    if tensor.layout is not strided:
        raise unsupported(f"a tensor with the layout {tensor.layout}; use to_dense first")
    if type(tensor) is not Tensor:
        if hasattr(tensor, "trigger_wait"):
            # The result of a functional collective.
            return _checked(tensor.trigger_wait())
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise unsupported(f"a {type(tensor).__name__}; pass the plain tensor within it")
    if tensor.is_nested or tensor.is_quantized:
        raise unsupported(f"a {'nested' if tensor.is_nested else 'quantized'} tensor")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise unsupported(f"a tensor on the device {tensor.device}")
    return tensor


def _span(tensor: Tensor) -> Span | None:
    """Of a checked tensor, unless its memory does not hold its values in their order."""
    if not tensor.is_contiguous() or tensor.is_neg() or tensor.is_conj():
        return None
    start, length, storage = tensor.data_ptr(), tensor.nbytes, tensor.untyped_storage()
    if length and start + length > storage.data_ptr() + storage.nbytes():
        raise ValueError("a tensor's storage has been freed or shrunk")
    return start, length, _TYPES.get(tensor.dtype, "uint8")


def span_if_ordinary(tensor: Tensor) -> Span | None:
    """For the short path: a tensor of real numbers on the CPU that needs no copy or further check."""
    is_ordinary = type(tensor) is Tensor and tensor.dtype in _NUMBERS and tensor.is_cpu
    return (
        _span(tensor) if is_ordinary and tensor.layout is strided and not tensor.is_nested else None
    )


def _copy(tensor: Tensor) -> tuple[Tensor, Span]:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    span = _span(copy.copy_(tensor.detach()))
    assert span is not None
    return copy, span


class Call:
    """Collects a call's steps. A tensor is copied only if it is not contiguous, or overlaps a target.

    Add a call's targets before its sources.
    """

    __slots__ = ("_written", "copies", "gpu", "label", "rank", "size", "steps", "tensors")

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        # For a call that leancomm's own names would not describe.
        self.label = ""
        self.steps: list[Step] = []
        # All that the steps use. They must live until the call has ended.
        self.tensors: list[Tensor] = []
        # What to copy afterwards, as the user's tensor and ours.
        self.copies: list[tuple[Tensor, Tensor]] = []
        self.gpu: torch.device | None = None
        self._written: list[Span] = []

    def _keep(self, tensor: Tensor) -> None:
        gpu = None if tensor.is_cpu else tensor.device
        if gpu != self.gpu and self.tensors:
            raise ValueError(f"a call has tensors on {self.tensors[0].device} and {tensor.device}")
        self.gpu = gpu
        self.tensors.append(tensor)

    def _overlaps_a_target(self, span: Span) -> bool:
        before = bisect(self._written, (span[0] + span[1],))
        return before > 0 and sum(self._written[before - 1][:2]) > span[0]

    def source(self, tensor: Tensor) -> Span:
        span = _span(tensor := _checked(tensor))
        if span is None or self._overlaps_a_target(span):
            tensor, span = _copy(tensor)
        self._keep(tensor)
        return span

    def target(self, tensor: Tensor, is_written: bool = True) -> Span:
        span = _span(tensor := _checked(tensor))
        if span is None or (self._written and self._overlaps_a_target(span)):
            users, (tensor, span) = tensor, _copy(tensor)
            if is_written:
                self.copy_back(users, tensor)
        self._keep(tensor)
        if span[1]:
            insort(self._written, span)
        return span

    def filled_target(self, tensor: Tensor, values: Tensor) -> Span:
        """For a step that works in place, on `values`."""
        values, span = _checked(values), self.target(tensor)
        if _span(values) != span:
            copy_all([(self.tensors[-1], values)])
        return span

    def copy_back(self, users: Tensor, ours: Tensor) -> None:
        users = _checked(users)
        if any(stride == 0 and size > 1 for stride, size in zip(users.stride(), users.shape)):
            raise ValueError("an expanded tensor cannot be written; make it contiguous first")
        self.copies.append((users, ours))

    def add(
        self,
        kind: str,
        source: Span = NOTHING,
        target: Span = NOTHING,
        op: str = "SUM",
        peer: int = 0,
        counts: tuple[list[int], list[int]] | None = None,
    ) -> None:
        if not 0 <= peer < self.size:
            raise ValueError(f"there is no rank {peer} in a group of {self.size}")
        self.steps.append((kind, source, target, op, peer, counts))


def reduction(op: str, dtype: torch.dtype) -> str:
    """leancomm's op for PyTorch's on this type."""
    if dtype is torch.bool:
        return _BOOL_OPS.get(op, op)
    if dtype not in _TYPES or (dtype.is_complex and op not in ("SUM", "AVG")):
        raise unsupported(f"ReduceOp.{op} of {dtype}")
    return op


def copy_all(copies: list[tuple[Tensor, Tensor]]) -> None:
    """Like a collective's own writes, these are unknown to autograd."""
    with torch.inference_mode():
        for target, source in copies:
            target.data.copy_(source.reshape(target.shape))
