"""A back end for torch.distributed: `init_process_group("leancomm")`.

PyTorch finds it without an import. docs/pytorch.md is the manual.
"""

__all__ = ["register"]


def register() -> None:
    """Makes the name "leancomm" known to PyTorch, which calls this when it is imported.

    Call it only if the package is not installed, or TORCH_DEVICE_BACKEND_AUTOLOAD is 0.
    """
    import torch.distributed as dist

    if dist.is_available() and "leancomm" not in dist.Backend.backend_list:
        from . import _registration

        _registration.register()
