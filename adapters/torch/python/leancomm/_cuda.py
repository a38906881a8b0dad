"""Calls on CUDA tensors. PyTorch's own streams, events and allocator keep their order."""

from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from ._call import Call, copy_all
from ._native import Context
from ._work import Done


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

    def run(self, call: Call, outputs: list[Tensor], queue: object) -> OnStream:
        """On the current stream if `queue` is None, and otherwise on the side stream of that name,
        which for a message is a tuple."""
        if call.gpu != self.device:
            if not isinstance(queue, tuple):
                self.context.skip()
            raise ValueError(f"this group works on {self.device}, but a tensor is on {call.gpu}")
        stream = current = torch.cuda.current_stream(self.device)
        if queue is not None:
            if queue not in self._streams:
                # Two from PyTorch's pool may be one, and a send would then wait behind a receive.
                self._streams[queue] = torch.cuda.ExternalStream(
                    self.context.new_stream(), self.device
                )
            stream = self._streams[queue]
            stream.wait_stream(current)
            for tensor in call.tensors + [users for users, _ in call.copies]:
                tensor.record_stream(stream)
        self.context.queue_on_gpu(call.label, call.steps, stream.cuda_stream)
        if call.copies:
            with torch.cuda.stream(stream):
                copy_all(call.copies)
        return OnStream(outputs, stream, self.context)
