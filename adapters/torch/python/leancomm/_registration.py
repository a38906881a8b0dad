"""The two hooks in PyTorch. Every `import torch` runs this, so the rest is loaded later."""

import os
import sys
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import _rendezvous_handlers

NAME = "leancomm"
# Some of PyTorch's code moves tensors to a GPU if the back end lists one.
_DEVICES = ["cpu", "cuda"] if torch.backends.cuda.is_built() else ["cpu"]


def _requested_backend(caller: str) -> str:
    """The `backend` argument of a calling function of PyTorch, which does not pass it on."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != caller:
        frame = frame.f_back
    return "" if frame is None else str(frame.f_locals.get("backend")).lower()


def _create(options: Any, _backend_options: object) -> object:
    from . import _group

    # As in "cpu:leancomm,cuda:nccl".
    pairs = [pair.split(":") for pair in _requested_backend("_new_process_group_helper").split(",")]
    devices = [pair[0] for pair in pairs if pair[1:] == [NAME]] or _DEVICES
    is_mixed = any(pair[1:] not in ([], [NAME]) for pair in pairs)
    return _group.create(options, devices, is_mixed=is_mixed)


def register() -> None:
    from_environment = _rendezvous_handlers["env"]

    def rendezvous(url: str, **options: Any) -> Iterator[tuple[Any, int, int]]:
        """Steps in only where PyTorch would fail for want of RANK, as under mpirun."""
        given = parse_qs(urlparse(url).query)
        has_rank = "RANK" in os.environ or "rank" in given
        if has_rank or NAME not in _requested_backend("init_process_group"):
            yield from from_environment(url, **options)
        else:
            from . import _rendezvous

            store, rank, size = _rendezvous.from_launcher(options["timeout"])
            wanted = given.get("world_size", [os.environ.get("WORLD_SIZE", size)])[0]
            if int(wanted) != size:
                raise ValueError(
                    f"leancomm: the world size should be {wanted}, but the launcher's is {size}; "
                    "pass `rank` to init_process_group, or set RANK"
                )
            yield store, rank, size

    _rendezvous_handlers["env"] = rendezvous
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=_DEVICES)
