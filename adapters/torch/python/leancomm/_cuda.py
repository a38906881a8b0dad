"""Calls on CUDA tensors. PyTorch's own streams, events and allocator keep their order."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ._call import Call, copy_all
from ._errors import USERS_TAG_0
from ._native import Context
from ._work import Done

if TYPE_CHECKING:
    from ._native import Span


class OnStream(Done):
    """As with PyTorch's NCCL group, `wait` makes the current stream wait, and not the host."""

    def __init__(self, outputs: list[Tensor], stream: torch.cuda.Stream, context: Context) -> None:
        super().__init__(outputs)
        self._context = context
        self._stream, self._event = stream, stream.record_event()

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._context.check()
        torch.cuda.current_stream(self._stream.device).wait_event(self._event)
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def get_future(self) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future(devices=[self._stream.device])
        # It records its own event on the current stream.
        with torch.cuda.stream(self._stream):
            future.set_result(self._outputs)
        return future


class Gpu:
    """A group's context on one GPU."""

    def __init__(self, context: Context, device: torch.device) -> None:
        self.context, self.device = context, device
        self._streams: dict[object, torch.cuda.Stream] = {}

    def _side_stream(self, name: object, call: Call) -> torch.cuda.Stream:
        """It follows the current stream, and the allocator keeps the call's tensors for it."""
        if name not in self._streams:
            # Two from PyTorch's pool may be one, and a send would then wait behind a receive.
            self._streams[name] = torch.cuda.ExternalStream(self.context.new_stream(), self.device)
        stream = self._streams[name]
        stream.wait_stream(torch.cuda.current_stream(self.device))
        for tensor in call.tensors + [users for users, _ in call.copies]:
            tensor.record_stream(stream)
        return stream

    def _elsewhere(self, call: Call) -> Exception:
        return ValueError(f"this group works on {self.device}, but a tensor is on {call.gpu}")

    def _finish(self, call: Call, outputs: list[Tensor], stream: torch.cuda.Stream) -> OnStream:
        if call.copies:
            with torch.cuda.stream(stream):
                copy_all(call.copies)
        return OnStream(outputs, stream, self.context)

    def run(self, call: Call, outputs: list[Tensor], *, is_async: bool) -> OnStream:
        if call.gpu != self.device:
            self.context.skip()
            raise self._elsewhere(call)
        stream = (
            self._side_stream("collectives", call)
            if is_async
            else torch.cuda.current_stream(self.device)
        )
        self.context.queue_on_gpu(call.label, call.steps, stream.cuda_stream)
        return self._finish(call, outputs, stream)

    def post(self, call: Call, tensor: Tensor, span: Span, peer: int, *, is_send: bool) -> OnStream:
        if call.gpu != self.device:
            raise self._elsewhere(call)
        stream = self._side_stream((peer, is_send), call)
        # NCCL matches messages in order, whatever their tags.
        self.context.post_on_gpu(is_send, span, peer, USERS_TAG_0, stream.cuda_stream)
        return self._finish(call, [tensor], stream)
