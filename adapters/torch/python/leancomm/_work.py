"""Calls that may not have ended yet."""

import threading
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ._call import copy_all
from ._errors import exception
from ._native import Event

_T = TypeVar("_T")


class Worker:
    """A thread that runs tasks in order, from the first on. It does not keep the process alive."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def submit(self, task: Callable[[], object]) -> None:
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="leancomm", daemon=True)
                self._thread.start()
        self._tasks.put(task)

    def _run(self) -> None:
        while task := self._tasks.get():
            task()
            # It holds tensors.
            del task

    def is_current(self) -> bool:
        return self._thread is threading.current_thread()

    def drain(self) -> None:
        """Waits for the tasks so far."""
        if self._thread is not None and self._thread.is_alive() and not self.is_current():
            done = threading.Event()
            self.submit(done.set)
            done.wait()

    def stop(self) -> None:
        self.drain()
        self._tasks.put(None)


def interruptibly(function: Callable[..., _T], *arguments: object) -> _T:
    """Ctrl-C ends the wait for a call that nothing can abort, and leaves its thread behind."""
    outcome: futures.Future[_T] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(function(*arguments))
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="leancomm", daemon=True)
    thread.start()
    thread.join()
    return outcome.result()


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


def _too_late(timeout: timedelta | None, what: str) -> Exception:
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
        limit = timeout if timeout and timeout > timedelta(0) else self._timeout
        if self._event is not None and not self._event.wait(limit):
            raise _too_late(limit, self._what)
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
        try:
            self.wait()
        except Exception:
            return

    def get_future(self) -> torch.futures.Future[Any]:
        with self._lock:
            if self._future is not None:
                return self._future
            start: torch.futures.Future[None] = torch.futures.Future()
            # C++ callers, such as DDP, would take the error of `set_exception` for a result.
            self._future = start.then(lambda _: self.result())
        if self._worker is None:
            threading.Thread(target=start.set_result, args=[None], daemon=True).start()
        elif self._worker.is_current():
            # A callback may wait for it, and would so wait for its own thread.
            start.set_result(None)
        else:
            self._worker.submit(lambda: start.set_result(None))
        return self._future


class Receive(Queued):
    """A receive. One from any rank is posted only once a message has come."""

    def __init__(
        self, what: str, outputs: list[Tensor], copies: list[tuple[Tensor, Tensor]]
    ) -> None:
        super().__init__(what, outputs, copies, None)
        self._is_posted = threading.Event()
        self._peer = -1
        self._failure: Exception | None = None

    def posted(self, peer: int, event: Event) -> None:
        self._peer, self._event = peer, event
        self._is_posted.set()

    def failed(self, failure: Exception) -> None:
        self._failure = failure
        self._is_posted.set()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._is_posted.wait(timeout.total_seconds() if timeout else None):
            raise _too_late(timeout, self._what)
        if self._failure is not None:
            raise self._failure
        return super().wait(timeout)

    def is_completed(self) -> bool:
        return self._failure is not None or super().is_completed()

    def _source_rank(self) -> int:
        self.wait()
        return self._peer

    source_rank = _source_rank
