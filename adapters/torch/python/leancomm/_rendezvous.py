"""Finding the peers: through PyTorch's store, or through a launcher that has made none."""

import os
import secrets
import socket
import time
from collections.abc import Iterator
from datetime import timedelta
from itertools import count

import torch.distributed as dist

from ._errors import listed
from ._native import Manager
from ._threads import interruptibly

_NONCE_BYTES = 16
# A launcher answers a process only once, so its manager serves all later groups.
launchers_manager: Manager | None = None
_store_numbers = count()


def from_launcher(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """The store, the rank and the world size under mpirun or srun, or in a process alone."""
    global launchers_manager
    manager = launchers_manager = launchers_manager or interruptibly(Manager, timeout, None)
    rank, size, local_rank, local_size = manager.position()
    os.environ.setdefault("LOCAL_RANK", str(local_rank))
    context = manager.create(f"store {next(_store_numbers)}", None, list(range(size)), timeout)
    address = ""
    if rank == 0:
        is_local = local_size == size
        host = "127.0.0.1" if is_local else os.environ.get("MASTER_ADDR") or socket.gethostname()
        # Left to itself, the store would listen on all interfaces.
        listener = socket.create_server((host, 0)) if is_local else None
        store = dist.TCPStore(
            host,
            listener.getsockname()[1] if listener else 0,
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach() if listener else None,
        )
        address = f"{host}:{store.port}"
    host, _, port = context.broadcast_bytes(address.encode()).decode().rpartition(":")
    if rank != 0:
        store = dist.TCPStore(host, int(port), timeout=timeout)
    manager.remove(context)
    return store, rank, size


def from_store(store: dist.Store, rank: int, world_ranks: list[int], timeout: timedelta) -> Manager:
    """A manager of one group's members."""
    rounds = count()

    def allgather(own: bytes) -> bytes:
        round_store = dist.PrefixStore(f"leancomm/{next(rounds)}", store)
        if rank == 0:
            return _collect(round_store, own, world_ranks, timeout)
        return _contribute(round_store, own, rank, world_ranks, timeout)

    return Manager(timeout, allgather)


# A store outlives a restart of the ranks, with whatever they have left in it. So rank 0 files each
# attempt under a random name, and the others take only a result that has their own nonce.


def _polls(timeout: timedelta) -> Iterator[None]:
    """Unlike the store's own wait, this lets Ctrl-C through."""
    end, pause = time.monotonic() + timeout.total_seconds(), 0.001
    yield
    while time.monotonic() < end:
        time.sleep(pause)
        pause = min(1.5 * pause, 0.1)
        yield


def _absence(ranks: list[int], timeout: timedelta) -> Exception:
    error: Exception = dist.DistStoreError(
        f"leancomm: Timeout: waited {timeout.total_seconds():g}s for {listed(ranks)} to make the "
        "group; the group's timeout sets this deadline"
    )
    vars(error).update(kind="Timeout", ranks=ranks)
    return error


def _absent(store: dist.Store, attempt: str, world_ranks: list[int]) -> list[int]:
    others = enumerate(world_ranks[1:], 1)
    return [world_rank for rank, world_rank in others if not store.check([f"{attempt}/{rank}"])]


def _collect(store: dist.Store, own: bytes, world_ranks: list[int], timeout: timedelta) -> bytes:
    attempt = secrets.token_hex(_NONCE_BYTES)
    store.set("attempt", attempt)
    keys = [f"{attempt}/{rank}" for rank in range(1, len(world_ranks))]
    if keys and not any(store.check(keys) for _ in _polls(timeout)):
        raise _absence(_absent(store, attempt, world_ranks), timeout)
    entries = [bytes(_NONCE_BYTES) + own, *(store.get(key) for key in keys)]
    nonces = b"".join(entry[:_NONCE_BYTES] for entry in entries)
    result = b"".join(entry[_NONCE_BYTES:] for entry in entries)
    store.set(f"{attempt}/all", nonces + result)
    return result


def _contribute(
    store: dist.Store, own: bytes, rank: int, world_ranks: list[int], timeout: timedelta
) -> bytes:
    nonce, attempt = secrets.token_bytes(_NONCE_BYTES), ""
    for _ in _polls(timeout):
        latest = store.get("attempt").decode() if store.check(["attempt"]) else ""
        if attempt and store.check([f"{attempt}/all"]):
            result: bytes = store.get(f"{attempt}/all")
            if result.startswith(nonce, rank * _NONCE_BYTES):
                return result[len(world_ranks) * _NONCE_BYTES :]
        if latest != attempt:
            attempt = latest
            store.set(f"{attempt}/{rank}", nonce + own)
    absent = _absent(store, attempt, world_ranks) if attempt else []
    raise _absence(absent or world_ranks[:1], timeout)
