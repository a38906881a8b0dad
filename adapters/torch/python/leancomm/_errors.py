"""leancomm's errors as PyTorch's exceptions."""

import re

import torch.distributed as dist

# What PyTorch's tag 0 travels as, since the collectives on lists use leancomm's.
USERS_TAG_0 = 1 << 31

# For each context whose manager has only its group: the members' ranks in PyTorch's world.
renumbered: dict[str, list[int]] = {}

_TYPES: dict[str, type[Exception]] = {
    "InvalidArgument": ValueError,
    "PeerLost": dist.DistNetworkError,
}


def exception(kind: str, message: str, ranks: list[int], key: str | None = None) -> Exception:
    """It has leancomm's `kind`, and the `ranks` at fault."""
    message = re.sub(r"(ContextOptions::|set_)timeout sets", "the group's timeout sets", message)
    message = message.replace(f"tag {USERS_TAG_0})", "tag 0)")
    if key is not None and (members := renumbered.get(key.removesuffix(" cuda"))):
        message += f"\n  these numbers count within the group, which has the {listed(members)}"
        ranks = [members[rank] for rank in ranks]
    error: Exception = _TYPES.get(kind, dist.DistBackendError)(f"leancomm: {kind}: {message}")
    vars(error).update(kind=kind, ranks=ranks)
    return error


def unsupported(what: str) -> Exception:
    return NotImplementedError(f"leancomm does not support {what}")


def listed(ranks: list[int]) -> str:
    """As in "ranks 1, 2"."""
    more = f" and {len(ranks) - 16} more" if len(ranks) > 16 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:16]))}{more}"
