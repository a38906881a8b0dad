"""Calls that may not have ended yet."""

import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._call import Call, copy_all
from ._errors import exception
from ._native import Event
from ._threads import Worker, start


class Done(dist.Work):  # type: ignore[misc]
    """A call that has succeeded, and the base of the others."""

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self._outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self._outputs)
        return future


def too_late(timeout: timedelta | None, what: str) -> Exception:
    seconds = timeout.total_seconds() if timeout else 0
    message = f"{what} is still open after the timeout of {seconds:g}s that was given to wait"
    return exception("Timeout", message, [])


class Queued(Done):
    """A call on the CPU. Without a `worker` it may end before earlier ones, and gets its own."""

    def __init__(
        self,
        what: str,
        outputs: list[Tensor],
        copies: list[tuple[Tensor, Tensor]],
        event: Event | None,
        worker: Worker | None = None,
        timeout: timedelta | None = None,
    ) -> None:
        super().__init__(outputs)
        self._what, self._copies, self._event = what, copies, event
        self._worker, self._timeout = worker, timeout
        self._future: torch.futures.Future[Any] | None = None
        self._lock = threading.Lock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        return self._end(timeout if timeout and timeout > timedelta(0) else self._timeout)

    def _end(self, limit: timedelta | None) -> bool:
        if self._event is not None and not self._event.wait(limit):
            raise too_late(limit, self._what)
        if self._copies:
            with self._lock:
                copy_all(self._copies)
                self._copies = []
        return True

    def is_completed(self) -> bool:
        if self._event is None or not self._event.is_done():
            return False
        self.settle()
        return True

    def settle(self) -> None:
        """Waits, and leaves any failure to the user's own wait."""
        with suppress(Exception):
            self._end(None)

    def get_future(self) -> torch.futures.Future[Any]:
        with self._lock:
            if self._future is not None:
                return self._future
            first: torch.futures.Future[None] = torch.futures.Future()
            # C++ callers, such as DDP, would take the error of `set_exception` for a result.
            self._future = first.then(lambda _: self.result())
        if self._worker is None:
            start(lambda: first.set_result(None))
        elif self._worker.is_current():
            # A callback may wait for it, and would so wait for its own thread.
            first.set_result(None)
        else:
            self._worker.submit(self.settle, lambda: first.set_result(None))
        return self._future


class Receive(Queued):
    """It knows its sender."""

    def __init__(
        self, what: str, call: Call, tensor: Tensor, peer: int, event: Event | None
    ) -> None:
        super().__init__(what, [tensor], call.copies, event)
        self._peer = peer

    def _source_rank(self) -> int:
        self.wait()
        return self._peer

    source_rank = _source_rank
