"""Turn a device setting into a torch device."""

import os
from typing import Literal

import torch

from flwr_vfl.errors import InputError

DeviceName = Literal["auto", "cpu", "cuda"]


def choose_device(name: DeviceName) -> torch.device:
    """Return the device for `name`. ``"auto"`` is CUDA where this process can see a GPU."""
    if name == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        make_cuda_repeatable()
        return torch.device("cuda")
    if name == "cuda":
        raise InputError(
            "device is 'cuda', but this process sees no GPU. Use 'auto' or 'cpu', or on Ray give "
            "the parties a share of one with party_gpus."
        )
    return torch.device("cpu")


def make_cuda_repeatable() -> None:
    """Have CUDA give the same full-precision result every time, in this whole process.

    A repeated step would otherwise make other weights, which count as a new released version.
    """
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    if not torch.are_deterministic_algorithms_enabled():
        # A user's module may have a layer without a repeatable kernel. Torch then names it.
        torch.use_deterministic_algorithms(True, warn_only=True)
