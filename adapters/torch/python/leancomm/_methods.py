"""The methods that PyTorch calls on a process group or a back end, in all their overloads."""

import sys
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from . import _collectives as lower
from ._communicator import Communicator, Options
from ._errors import listed, unsupported
from ._work import Done

_OPS = {
    getattr(dist.ReduceOp.RedOpType, name).value: name
    for name in ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")
}
_ZERO = timedelta(0)


def _op_name(op: Any) -> str:
    # A ReduceOp has the value in its `op`, and the constants such as ReduceOp.SUM are that.
    if name := _OPS.get(int(getattr(op, "op", op))):
        return name
    raise unsupported("ReduceOp.PREMUL_SUM; multiply first")


def _options(names: tuple[str, ...], given: tuple[Any, ...], named: dict[str, Any]) -> Options:
    """From one of PyTorch's option objects, or else from the values `names` and `timeout`."""
    first: Any = given[0] if given else named.get("opts")
    if (timeout := getattr(first, "timeout", None)) is not None:
        return Options(
            _op_name(first.reduceOp) if "op" in names else "SUM",
            first.rootRank if "root" in names else 0,
            getattr(first, "asyncOp", True),
            timeout if timeout >= _ZERO else None,
        )
    values = dict(zip((*names, "timeout"), given)) | named
    op = _op_name(values.get("op", dist.ReduceOp.SUM))
    return Options(op, values.get("root", 0), True, values.get("timeout"))


def _only(tensors: Tensor | list[Tensor]) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise unsupported(f"{len(tensors)} tensors for one rank in this call; pass one")
    return tensors[0]


def _only_list(lists: list[Any]) -> list[Tensor]:
    if not lists or isinstance(lists[0], Tensor):
        return lists
    if len(lists) != 1:
        raise unsupported(f"{len(lists)} lists for one rank in this call; pass one")
    return list(lists[0])


class Methods:
    """The first base of both classes, so that C++ callers find these too."""

    _communicator: Communicator

    def allreduce(self, tensors: Any, *given: Any, **named: Any) -> Done:
        options, tensor, comm = _options(("op",), given, named), _only(tensors), self._communicator
        done = comm.run_short("allreduce", tensor, options)
        return done or comm.run(lower.all_reduce, options, [tensor], options.op)

    def allreduce_coalesced(self, tensors: list[Tensor], *given: Any, **named: Any) -> Done:
        options = _options(("op",), given, named)
        return self._communicator.run(lower.all_reduce, options, list(tensors), options.op)

    def broadcast(self, tensors: Any, *given: Any, **named: Any) -> Done:
        options, tensor, comm = (
            _options(("root",), given, named),
            _only(tensors),
            self._communicator,
        )
        done = comm.run_short("broadcast", tensor, options)
        return done or comm.run(lower.broadcast, options, tensor, options.root)

    def reduce(self, tensors: Any, *given: Any, **named: Any) -> Done:
        options, tensor = _options(("root", "op"), given, named), _only(tensors)
        done = self._communicator.run_short("reduce", tensor, options)
        return done or self._communicator.run(
            lower.reduce, options, tensor, options.op, options.root
        )

    def allgather(self, outputs: list[Any], inputs: Any, *given: Any, **named: Any) -> Done:
        options, lists = _options((), given, named), [_only_list(outputs)]
        return self._communicator.run(lower.all_gather, options, lists, [_only(inputs)])

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], *given: Any, **named: Any
    ) -> Done:
        """`outputs` has a list for each rank."""
        lists = [list(of_input) for of_input in zip(*outputs, strict=True)]
        return self._communicator.run(lower.all_gather, _options((), given, named), lists, inputs)

    def all_gather_single(self, output: Tensor, input: Tensor, *given: Any, **named: Any) -> Done:
        options, comm = _options((), given, named), self._communicator
        done = comm.run_short("allgather", output, options, input)
        return done or comm.run(lower.all_gather_single, options, [output], [input])

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], *given: Any, **named: Any
    ) -> Done:
        options = _options((), given, named)
        return self._communicator.run(lower.all_gather_single, options, outputs, inputs)

    def reduce_scatter(self, outputs: Any, inputs: list[Any], *given: Any, **named: Any) -> Done:
        options, tensors = _options(("op",), given, named), (_only(outputs), _only_list(inputs))
        return self._communicator.run(lower.reduce_scatter, options, *tensors, options.op)

    def reduce_scatter_single(
        self, output: Tensor, input: Tensor, *given: Any, **named: Any
    ) -> Done:
        options, comm = _options(("op",), given, named), self._communicator
        done = comm.run_short("reduce_scatter", output, options, input)
        return done or comm.run(lower.reduce_scatter_single, options, [output], [input], options.op)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], *given: Any, **named: Any
    ) -> Done:
        options, run = _options(("op",), given, named), self._communicator.run
        return run(lower.reduce_scatter_single, options, outputs, inputs, options.op)

    def gather(self, outputs: list[Any], inputs: Any, *given: Any, **named: Any) -> Done:
        options, tensors = _options(("root",), given, named), (_only_list(outputs), _only(inputs))
        return self._communicator.run(lower.gather, options, *tensors, options.root)

    def gather_single(self, output: Tensor, input: Tensor, *given: Any, **named: Any) -> Done:
        options = _options(("root",), given, named)
        return self._communicator.run(lower.gather_single, options, output, input, options.root)

    def scatter(self, outputs: Any, inputs: list[Any], *given: Any, **named: Any) -> Done:
        options, tensors = _options(("root",), given, named), (_only(outputs), _only_list(inputs))
        return self._communicator.run(lower.scatter, options, *tensors, options.root)

    def alltoall(
        self, outputs: list[Tensor], inputs: list[Tensor], *given: Any, **named: Any
    ) -> Done:
        return self._communicator.run(lower.all_to_all, _options((), given, named), outputs, inputs)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        *given: Any,
        **named: Any,
    ) -> Done:
        options, splits = _options((), given, named), (output_split_sizes, input_split_sizes)
        comm, rows = self._communicator, output.shape[:1]
        is_even = not any(splits) and rows == input.shape[:1] and sum(rows) % len(comm.ranks) == 0
        done = comm.run_short("alltoall", output, options, input) if is_even else None
        return done or comm.run(lower.all_to_all_single, options, output, input, *splits)

    # Their other names.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    gather_into_tensor = gather_single
    alltoall_base = all_to_all_single

    def barrier(self, *given: Any, **named: Any) -> Done:
        options = _options((), given, named)
        work = self._communicator.run(lower.barrier, options)
        if not options.is_async:
            self._communicator.end_earlier_calls()
        return work

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Every barrier names the absent ranks. This one adds the words of Gloo's error."""
        timeout = getattr(timeout, "timeout", timeout)
        limit = timeout if timeout is not None and timeout >= _ZERO else None
        try:
            self._communicator.run(lower.barrier, Options("SUM", 0, False, limit))
        except dist.DistError as error:
            if ranks := getattr(error, "ranks", []):
                absent = listed(ranks if wait_all_ranks else ranks[:1]).capitalize()
                error.args = (f"{absent} failed to pass monitoredBarrier: {error}",)
            raise

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Done:
        return self._communicator.send(_only(tensors), dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Done:
        return self._communicator.recv(_only(tensors), srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Done:
        return self._communicator.recv(_only(tensors), None, tag)

    recvAnysource = recv_anysource

    def set_timeout(self, timeout: timedelta) -> None:
        self._communicator.set_timeout(timeout)

    def abort(self) -> None:
        self._communicator.abort()

    def shutdown(self) -> None:
        self._communicator.close(is_hurried=sys.exc_info()[1] is not None)

    def getBackendName(self) -> str:
        return "leancomm"
