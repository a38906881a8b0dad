"""Receives from any rank. leancomm's need a rank, so each is posted once a message has come."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta

from torch import Tensor

from ._call import Call
from ._native import Context, Event
from ._threads import start
from ._work import Receive, too_late

_SECONDS_TO_POLL = 0.005


class FromAnyRank(Receive):
    """Until it is posted."""

    def __init__(
        self, call: Call, tensor: Tensor, post: Callable[[int], Event], queue: Queue
    ) -> None:
        super().__init__("the receive from any rank", call, tensor, -1, None)
        self._post, self._queue = post, queue
        self._failure: Exception | None = None
        self.is_matched = threading.Event()

    def match(self, probe: Callable[[], int | None]) -> bool:
        try:
            if (peer := probe()) is None:
                return False
            self._peer, self._event = peer, self._post(peer)
        except Exception as error:
            self._failure = error
        self.is_matched.set()
        return True

    def _end(self, limit: timedelta | None) -> bool:
        if limit is None:
            self._queue.wait_for(self)
        elif not self.is_matched.wait(limit.total_seconds()):
            raise too_late(limit, self._what)
        if self._failure is not None:
            raise self._failure
        return super()._end(limit)

    def is_completed(self) -> bool:
        return self._failure is not None or super().is_completed()


class Queue:
    """The receives with one tag, in order. Whoever holds the lock matches the first."""

    def __init__(self, context: Context, tag: int) -> None:
        self._context, self._tag, self._lock = context, tag, threading.Lock()
        self.open: deque[FromAnyRank] = deque()

    def _match_first(self, probe: Callable[[int], int | None]) -> bool:
        is_matched = bool(self.open) and self.open[0].match(lambda: probe(self._tag))
        if is_matched:
            self.open.popleft()
        return is_matched

    def poll(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                while self._match_first(self._context.try_probe):
                    pass
            finally:
                self._lock.release()

    def wait_for(self, receive: FromAnyRank) -> None:
        """Only this has the group's deadline."""
        while not receive.is_matched.is_set():
            if self._lock.acquire(timeout=_SECONDS_TO_POLL):
                try:
                    if not receive.is_matched.is_set():
                        self._match_first(self._context.probe)
                finally:
                    self._lock.release()


class Listener:
    """A sender may wait for its receive while nobody waits here. So a thread polls while any is open."""

    def __init__(self, context: Context) -> None:
        self._context, self._lock = context, threading.Lock()
        self._queues: dict[int, Queue] = {}
        self._thread: threading.Thread | None = None

    def add(self, call: Call, tensor: Tensor, tag: int, post: Callable[[int], Event]) -> Receive:
        with self._lock:
            if not self._queues:
                self._thread = start(self._run)
            queue = self._queues.setdefault(tag, Queue(self._context, tag))
            queue.open.append(receive := FromAnyRank(call, tensor, post, queue))
        return receive

    def _run(self) -> None:
        while True:
            time.sleep(_SECONDS_TO_POLL)
            with self._lock:
                for queue in self._queues.values():
                    queue.poll()
                self._queues = {tag: queue for tag, queue in self._queues.items() if queue.open}
                if not self._queues:
                    return

    def join(self) -> None:
        """Once the context is removed, which fails the open receives."""
        if self._thread is not None:
            self._thread.join()
