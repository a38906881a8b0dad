"""The threads behind futures and unabortable calls. None keeps the process alive."""

import threading
from collections.abc import Callable
from concurrent import futures
from queue import SimpleQueue
from typing import TypeVar

from ._native import interrupt_this_thread

_T = TypeVar("_T")
Task = Callable[[], object]
# How long a future's callbacks hold up the next future's.
_SECONDS_IN_ORDER = 0.1


def start(target: Task) -> threading.Thread:
    thread = threading.Thread(target=target, name="leancomm", daemon=True)
    thread.start()
    return thread


class Worker:
    """Ends a group's collectives in order. A callback may wait for a later future, so there are two
    threads, as in Gloo."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[tuple[Task, Task | None] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._starting, self._turn = threading.Lock(), threading.Lock()
        self._in_callbacks: threading.Event | None = None

    def submit(self, settle: Task, run_callbacks: Task | None = None) -> None:
        with self._starting:
            self._threads = self._threads or [start(self._run) for _ in range(2)]
        self._tasks.put((settle, run_callbacks))

    def _run(self) -> None:
        # The main thread may be waiting for a future.
        interrupt_this_thread()
        while self._run_one():
            pass

    def _run_one(self) -> bool:
        with self._turn:
            if (task := self._tasks.get()) is None:
                return False
            settle, run_callbacks = task
            settle()
            if run_callbacks is None:
                return True
            if self._in_callbacks is not None:
                self._in_callbacks.wait(_SECONDS_IN_ORDER)
            self._in_callbacks = have_ended = threading.Event()
        run_callbacks()
        have_ended.set()
        return True

    def is_current(self) -> bool:
        return threading.current_thread() in self._threads

    def drain(self) -> None:
        """Waits until the collectives so far have settled."""
        if self._threads and not self.is_current():
            done = threading.Event()
            self.submit(done.set)
            done.wait()

    def stop(self) -> None:
        """Waits for the callbacks too. A later task starts new threads."""
        is_current = self.is_current()
        with self._starting:
            threads, self._threads = self._threads, []
            for _ in threads:
                self._tasks.put(None)
        for thread in [] if is_current else threads:
            thread.join()


def interruptibly(function: Callable[..., _T], *arguments: object) -> _T:
    """Ctrl-C ends the wait for a call that nothing can abort, and leaves its thread behind."""
    outcome: futures.Future[_T] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(function(*arguments))
        except BaseException as error:
            outcome.set_exception(error)

    start(run).join()
    return outcome.result()
