"""leancomm's errors as PyTorch's exceptions."""

import re

import torch.distributed as dist

# What PyTorch's tag 0 travels as, since the collectives on lists use leancomm's.
USERS_TAG_0 = 1 << 31

_TYPES: dict[str, type[Exception]] = {
    "InvalidArgument": ValueError,
    "PeerLost": dist.DistNetworkError,
}


def exception(kind: str, message: str, ranks: list[int]) -> Exception:
    """It has leancomm's `kind`, and the `ranks` at fault."""
    message = re.sub(r"(ContextOptions::|set_)timeout sets", "the group's timeout sets", message)
    message = message.replace(f", tag {USERS_TAG_0})", ")")
    error: Exception = _TYPES.get(kind, dist.DistBackendError)(f"leancomm: {kind}: {message}")
    vars(error).update(kind=kind, ranks=ranks)
    return error


def unsupported(what: str) -> Exception:
    return NotImplementedError(f"leancomm does not support {what}")


def listed(ranks: list[int]) -> str:
    """As in "ranks 1, 2"."""
    more = f" and {len(ranks) - 16} more" if len(ranks) > 16 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:16]))}{more}"
