"""Making a process group: a context on the manager that all of a job's groups share."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend as BaseBackend

from . import _rendezvous
from ._communicator import LEAST_TO_START, Communicator, is_open
from ._errors import renumbered, unsupported
from ._methods import Methods
from ._native import Manager

# An older PyTorch has no constructor for it.
_CAN_MAKE_BACKENDS = "rank" in (BaseBackend.__init__.__doc__ or "")


class Backend(Methods, BaseBackend):  # type: ignore[misc]
    """Serves one kind of device in a group of PyTorch's own."""

    # PyTorch recurses without end if a subclass leaves one of these out.
    supports_coalescing = supports_reconfigure = supports_shrinking = False
    supports_splitting = supports_time_estimate = supports_window = False

    @property
    def options(self) -> object:
        return BaseBackend.Options("leancomm", self._communicator.timeout)

    def __init__(self, communicator: Communicator) -> None:
        BaseBackend.__init__(self, communicator.rank, len(communicator.ranks))
        self._communicator = communicator


class ProcessGroup(Methods, dist.ProcessGroup):  # type: ignore[misc]
    """PyTorch's own class would hide all of a `Work` but `wait`, such as a message's sender."""

    def __init__(self, communicator: Communicator, store: dist.Store, devices: list[str]) -> None:
        self._communicator, self._store = communicator, store
        dist.ProcessGroup.__init__(self, communicator.rank, len(communicator.ranks))
        self._add_backends([torch.device(device) for device in devices])

    def _add_backends(self, devices: list[torch.device]) -> None:
        self._backend = Backend(self._communicator)
        self._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
        for device in devices:
            self._register_backend(device, dist.ProcessGroup.BackendType.CUSTOM, self._backend)

    def get_group_store(self) -> dist.Store:
        return self._store


class GroupWithoutBackends(ProcessGroup):
    """For an older PyTorch. It keeps what PyTorch would keep in the back ends."""

    group_name = ""
    supports_coalescing = supports_splitting = False
    _device_types: tuple[torch.device, ...] = ()

    def _add_backends(self, devices: list[torch.device]) -> None:
        self._device_types = tuple(devices)

    def _set_group_name(self, name: str) -> None:
        self.group_name = name

    def _get_backend(self, device: torch.device) -> Any:
        return self


# The first group that has all ranks, while it is open. Its manager serves the later groups.
_founder: weakref.ref[Communicator] | None = None


def _shared_manager(world_size: int) -> Manager | None:
    launchers, founder = _rendezvous.launchers_manager, _founder and _founder()
    if founder and is_open(founder):
        return founder.manager
    return launchers if launchers and launchers.position()[1] == world_size else None


def create(options: Any, devices: list[str], *, is_mixed: bool) -> Backend | ProcessGroup:
    """`is_mixed` says that other back ends serve the group's other devices."""
    global _founder
    if is_mixed and not _CAN_MAKE_BACKENDS:
        raise unsupported(f"sharing a group with another back end in PyTorch {torch.__version__}")
    rank, size, timeout = options.group_rank, options.group_size, options.timeout
    ranks = list(options.global_ranks_in_group) or list(range(size))
    world_size = dist.get_world_size() if options.global_ranks_in_group else size
    name = f"group {options.group_id}"
    renumbered.pop(name, None)
    if manager := _shared_manager(world_size):
        communicator = Communicator(manager, name, rank, ranks, timeout)
    else:
        manager = _rendezvous.from_store(options.store, rank, ranks, max(timeout, LEAST_TO_START))
        if ranks != list(range(size)):
            renumbered[name] = ranks
        communicator = Communicator(manager, name, rank, list(range(size)), timeout)
        if ranks == list(range(world_size)):
            _founder = weakref.ref(communicator)

    device = getattr(getattr(options, "process_group", None), "bound_device_id", None)
    if device is not None and device.type == "cuda" and "cuda" in devices:
        communicator.gpu(device)
    if is_mixed:
        return Backend(communicator)
    kind = ProcessGroup if _CAN_MAKE_BACKENDS else GroupWithoutBackends
    group = kind(communicator, options.store, devices)
    group.bound_device_id = device
    return group
