"""PyTorch's collectives as leancomm's steps. Each returns the tensors that are its result."""

import torch
from torch import Tensor

from ._call import Call, reduction

# Up to this many bytes for each rank, copying a list costs less than a step for each of its tensors.
_MOST_BYTES_TO_JOIN = 32 << 10


def _check_list(call: Call, name: str, tensors: list[Tensor], like: Tensor) -> None:
    if len(tensors) != call.size:
        raise ValueError(f"{name} has {len(tensors)} tensors, but the group has {call.size} ranks")
    for tensor in tensors:
        if tensor.dtype != like.dtype or tensor.device != like.device:
            raise ValueError(
                f"{name} has a tensor of {tensor.dtype} on {tensor.device}, but the call's other "
                f"tensor is of {like.dtype} on {like.device}"
            )
    if tensors[call.rank].numel() != like.numel():
        raise ValueError(
            f"{name} has {tensors[call.rank].numel()} elements for this rank, but the call's other "
            f"tensor has {like.numel()}"
        )


def _check_types(output: Tensor, input: Tensor) -> None:
    if output.dtype != input.dtype:
        raise ValueError(f"the input is of {input.dtype}, but the output is of {output.dtype}")


def _is_worth_joining(tensors: list[Tensor]) -> bool:
    sizes = {tensor.nbytes for tensor in tensors}
    return len(tensors) > 2 and len(sizes) == 1 and sizes.pop() <= _MOST_BYTES_TO_JOIN


def _is_own_block(call: Call, part: Tensor, whole: tuple[int, int, str]) -> bool:
    is_there = part.is_contiguous() and part.data_ptr() == whole[0] + call.rank * part.nbytes
    return bool(is_there and part.nbytes * call.size == whole[1])


def _compare_calls(call: Call, label: str, root: int) -> None:
    """Messages have no signature, so an empty broadcast goes with them."""
    call.label = label
    call.add("broadcast", peer=root)


def all_reduce(call: Call, tensors: list[Tensor], op: str) -> list[Tensor]:
    for tensor in tensors:
        call.add("allreduce", target=call.target(tensor), op=reduction(op, tensor.dtype))
    return tensors


def broadcast(call: Call, tensor: Tensor, root: int) -> list[Tensor]:
    call.add("broadcast", target=call.target(tensor, is_written=root != call.rank), peer=root)
    return [tensor]


def reduce(call: Call, tensor: Tensor, op: str, root: int) -> list[Tensor]:
    target = call.target(tensor, is_written=root == call.rank)
    call.add("reduce", target=target, op=reduction(op, tensor.dtype), peer=root)
    return [tensor]


def barrier(call: Call) -> list[Tensor]:
    """leancomm's own barrier cannot be queued."""
    call.label = "barrier"
    # No rank ends a call before it has compared all ranks' calls, even an empty one.
    call.add("allreduce")
    return []


def all_gather_single(call: Call, outputs: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    targets = [call.target(output) for output in outputs]
    for output, target, input in zip(outputs, targets, inputs, strict=True):
        _check_types(output, input)
        if input.layout is torch.strided and _is_own_block(call, input, target):
            call.add("allgather_in_place", target=target)
        else:
            call.add("allgather", call.source(input), target)
    return outputs


def all_gather(call: Call, lists: list[list[Tensor]], inputs: list[Tensor]) -> list[Tensor]:
    call.label = "all_gather"
    for outputs, input in zip(lists, inputs, strict=True):
        _check_list(call, "the output list", outputs, input)
        if _is_worth_joining(outputs):
            joined = torch.empty((call.size, input.numel()), dtype=input.dtype, device=input.device)
            all_gather_single(call, [joined], [input])
            for output, block in zip(outputs, joined):
                call.copy_back(output, block)
            continue
        for root, output in enumerate(outputs):
            target = call.filled_target(output, input) if root == call.rank else call.target(output)
            call.add("broadcast", target=target, peer=root)
    return [output for outputs in lists for output in outputs]


def reduce_scatter_single(
    call: Call, outputs: list[Tensor], inputs: list[Tensor], op: str
) -> list[Tensor]:
    targets = [call.target(output) for output in outputs]
    for output, target, input in zip(outputs, targets, inputs, strict=True):
        _check_types(output, input)
        call.add("reduce_scatter", call.source(input), target, reduction(op, output.dtype))
    return outputs


def reduce_scatter(call: Call, output: Tensor, inputs: list[Tensor], op: str) -> list[Tensor]:
    call.label = "reduce_scatter"
    _check_list(call, "the input list", inputs, output)
    if _is_worth_joining(inputs):
        joined = torch.cat([input.detach().reshape(-1) for input in inputs])
        return reduce_scatter_single(call, [output], [joined], op)
    # The other ranks' inputs come first, as the output may be one of them and is then copied.
    others = {
        root: call.target(input, is_written=False)
        for root, input in enumerate(inputs)
        if root != call.rank
    }
    own = call.filled_target(output, inputs[call.rank])
    for root in range(call.size):
        call.add("reduce", target=others.get(root, own), op=reduction(op, output.dtype), peer=root)
    return [output]


def gather(call: Call, outputs: list[Tensor], input: Tensor, root: int) -> list[Tensor]:
    _compare_calls(call, "gather", root)
    if root == call.rank:
        _check_list(call, "the gather list", outputs, input)
        for peer, output in enumerate(outputs):
            call.add("recv", target=call.target(output), peer=peer)
    call.add("send", call.source(input), peer=root)
    return outputs


def gather_single(call: Call, output: Tensor, input: Tensor, root: int) -> list[Tensor]:
    if root != call.rank:
        call.add("gather", call.source(input), peer=root)
        return []
    _check_types(output, input)
    target = call.target(output)
    call.add("gather", call.source(input), target, peer=root)
    return [output]


def scatter(call: Call, output: Tensor, inputs: list[Tensor], root: int) -> list[Tensor]:
    _compare_calls(call, "scatter", root)
    call.add("recv", target=call.target(output), peer=root)
    if root == call.rank:
        _check_list(call, "the scatter list", inputs, output)
        for peer, input in enumerate(inputs):
            call.add("send", call.source(input), peer=peer)
    return [output]


def all_to_all(call: Call, outputs: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    _compare_calls(call, "all_to_all", 0)
    if len(inputs) != call.size:
        raise ValueError(f"the input list has {len(inputs)} tensors, for {call.size} ranks")
    _check_list(call, "the output list", outputs, inputs[call.rank])
    for peer, output in enumerate(outputs):
        call.add("recv", target=call.target(output), peer=peer)
    for peer, input in enumerate(inputs):
        call.add("send", call.source(input), peer=peer)
    return outputs


def _split_bytes(call: Call, tensor: Tensor, rows: list[int]) -> list[int]:
    """Without `rows` the split is even."""
    length = len(tensor) if tensor.dim() else 1
    rows = list(rows) or [length // call.size] * call.size
    if len(rows) != call.size or sum(rows) != length or min(rows) < 0:
        raise ValueError(f"{length} rows cannot be split as {rows} among {call.size} ranks")
    return [count * (tensor.nbytes // max(length, 1)) for count in rows]


def all_to_all_single(
    call: Call, output: Tensor, input: Tensor, received: list[int], sent: list[int]
) -> list[Tensor]:
    _check_types(output, input)
    target, source = call.target(output), call.source(input)
    counts = _split_bytes(call, input, sent), _split_bytes(call, output, received)
    if sent or received:
        call.add("alltoallv", source, target, counts=counts)
    else:
        call.add("alltoall", source, target)
    return [output]
