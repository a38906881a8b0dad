"""A process group's contexts, and running calls on them."""

import atexit
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler
from torch.distributed import DistError

from ._any_source import Listener
from ._call import NOTHING, Call, copy_all, span_if_ordinary
from ._cuda import Gpu
from ._errors import USERS_TAG_0, renumbered, unsupported
from ._native import Context, Event, Manager
from ._threads import Worker, interruptibly
from ._work import Done, Queued, Receive

# leancomm needs a timeout above zero.
_SHORTEST = timedelta(milliseconds=1)
# A group's timeout may be meant for its calls, and be shorter than its ranks are apart at the start.
LEAST_TO_START = timedelta(seconds=5)
# A rank that is failing must not wait long for its queued calls: the peers may be waiting for it elsewhere.
_LONGEST_TO_LEAVE = timedelta(seconds=3)


@dataclass(slots=True)
class Options:
    op: str
    root: int
    is_async: bool
    timeout: timedelta | None


# As with PyTorch's NCCL group, a blocking call's work has no result. Making one would take a tenth of its time.
_DONE = Done([])


def _is_on_gpu(argument: object) -> bool:
    if isinstance(argument, list | tuple):
        return any(map(_is_on_gpu, argument))
    return isinstance(argument, Tensor) and bool(argument.is_cuda)


class Communicator:
    """`ranks` are the members' ranks in `manager`."""

    def __init__(
        self, manager: Manager, name: str, rank: int, ranks: list[int], timeout: timedelta
    ) -> None:
        self.manager, self.name, self.rank, self.ranks = manager, name, rank, ranks
        self._cpu = interruptibly(manager.create, name, None, ranks, max(timeout, LEAST_TO_START))
        self._gpu: Gpu | None = None
        self._worker, self._listener = Worker(), Listener(self._cpu)
        self.set_timeout(timeout)
        _open[self] = os.getpid()

    def _contexts(self) -> list[Context]:
        return [self._cpu, self._gpu.context] if self._gpu else [self._cpu]

    def gpu(self, device: torch.device) -> Gpu:
        """The first call is a collective."""
        if self._gpu is None:
            timeout = max(self.timeout, LEAST_TO_START)
            context = interruptibly(
                self.manager.create, f"{self.name} cuda", device.index, self.ranks, timeout
            )
            context.set_timeout(self.timeout)
            self._gpu = Gpu(context, device)
        return self._gpu

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = max(timeout, _SHORTEST)
        for context in self._contexts():
            context.set_timeout(self.timeout)

    def run_short(
        self, kind: str, tensor: Tensor, options: Options, input: Tensor | None = None
    ) -> Done | None:
        """The usual blocking call on one tensor or two, in less time. Returns None for any other."""
        if options.is_async or options.timeout is not None or profiler._is_profiler_enabled:
            return None
        try:
            target = span_if_ordinary(tensor)
            source = NOTHING if input is None else span_if_ordinary(input)
        except ValueError:
            return None
        if target is None or source is None or options.root < 0:
            return None
        overlaps = source[0] < target[0] + target[1] and target[0] < source[0] + source[1]
        if overlaps or (input is not None and source[2] != target[2]):
            return None
        self._cpu.run("", [(kind, source, target, options.op, options.root, None)])
        return _DONE

    def run(self, lower: Callable[..., list[Tensor]], options: Options, *arguments: Any) -> Done:
        """Runs a function of `_collectives`."""
        if profiler._is_profiler_enabled:
            with profiler.record_function(f"leancomm:{lower.__name__}"):
                return self._run(lower, options, arguments)
        return self._run(lower, options, arguments)

    def _run(
        self, lower: Callable[..., list[Tensor]], options: Options, arguments: tuple[Any, ...]
    ) -> Done:
        call = Call(self.rank, len(self.ranks))
        try:
            outputs = lower(call, *arguments)
        except Exception:
            # Otherwise the peers could take this rank's next call for this one.
            if not _is_on_gpu(arguments):
                self._cpu.skip()
            elif self._gpu is not None:
                self._gpu.context.skip()
            raise
        if call.gpu is not None:
            return self.gpu(call.gpu).run(call, outputs, is_async=options.is_async)
        if options.is_async:
            event = self._cpu.queue(call.label, call.steps, call.tensors)
            what = f'{lower.__name__} in context "{self.name}"'
            work = Queued(what, outputs, call.copies, event, self._worker, options.timeout)
            if call.copies:
                self._worker.submit(work.settle)
            return work
        if options.timeout is None:
            self._cpu.run(call.label, call.steps)
        else:
            self._cpu.set_timeout(max(options.timeout, _SHORTEST))
            try:
                self._cpu.run(call.label, call.steps)
            finally:
                self._cpu.set_timeout(self.timeout)
        if call.copies:
            copy_all(call.copies)
        return _DONE

    def end_earlier_calls(self) -> None:
        """For a barrier, after which a program may use their results without a wait."""
        if self._gpu is not None:
            self._gpu.context.barrier()
        self._worker.drain()

    def _message(self, peer: int, tag: int) -> tuple[Call, int]:
        if not 0 <= tag < 1 << 31:
            raise ValueError(f"the tag is {tag}, but must be from 0 to 2**31 - 1")
        if not 0 <= peer < len(self.ranks):
            raise ValueError(f"there is no rank {peer} in a group of {len(self.ranks)}")
        return Call(self.rank, len(self.ranks)), tag or USERS_TAG_0

    def _name_of(self, peer: int) -> str:
        return f"rank {renumbered.get(self.name, self.ranks)[peer]}"

    def send(self, tensor: Tensor, peer: int, tag: int) -> Done:
        call, tag = self._message(peer, tag)
        span = call.source(tensor)
        if call.gpu is not None:
            return self.gpu(call.gpu).post(call, tensor, span, peer, is_send=True)
        event = self._cpu.isend(span, peer, tag, call.tensors)
        return Queued(f"the send to {self._name_of(peer)}", [tensor], [], event)

    def recv(self, tensor: Tensor, peer: int | None, tag: int) -> Done:
        call, tag = self._message(peer or 0, tag)
        span = call.target(tensor)
        if call.gpu is not None:
            if peer is None:
                raise unsupported("a receive from any rank into a CUDA tensor")
            return self.gpu(call.gpu).post(call, tensor, span, peer, is_send=False)

        def post(source: int) -> Event:
            return self._cpu.irecv(span, source, tag, call.tensors)

        if peer is None:
            return self._listener.add(call, tensor, tag, post)
        return Receive(f"the receive from {self._name_of(peer)}", call, tensor, peer, post(peer))

    def abort(self) -> None:
        for context in self._contexts():
            context.abort()
        with suppress(DistError):
            self.close()

    def close(self, *, is_hurried: bool = False) -> None:
        """Waits for the queued calls. As with Gloo, their failure on the CPU is only logged. On a GPU
        it is raised, since the program has gone on with the results."""
        if _open.get(self) != os.getpid():
            return
        if is_hurried:
            # An abort tells the peers that this rank is at fault, and a timeout would blame them.
            with suppress(DistError):
                if not self._cpu.record().wait(_LONGEST_TO_LEAVE):
                    self._cpu.abort()
            self.set_timeout(min(self.timeout, _LONGEST_TO_LEAVE))
        del _open[self]
        try:
            if self._gpu is not None:
                self.manager.remove(self._gpu.context)
        finally:
            try:
                self.manager.remove(self._cpu)
            except DistError as error:
                logging.getLogger("leancomm").warning("%s had failed: %s", self.name, error)
            self._worker.stop()
            self._listener.join()


# With the process that has made each.
_open: dict[Communicator, int] = {}


def is_open(communicator: Communicator) -> bool:
    return communicator in _open


@atexit.register
def _close_all() -> None:
    """Sends that have not left yet still do, and no thread of ours meets a dead interpreter."""
    for communicator in reversed(list(_open)):
        try:
            communicator.close(is_hurried=True)
        except DistError as error:
            # Nothing else changes the exit status by now.
            print(error, file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)
