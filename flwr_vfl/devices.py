"""Turn a device setting into a torch device."""

from typing import Literal

import torch

from flwr_vfl.errors import InputError

DeviceName = Literal["auto", "cpu", "cuda"]


def choose_device(name: DeviceName) -> torch.device:
    """Return the device for `name`. ``"auto"`` is CUDA where this process can see a GPU."""
    if name == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    if name == "cuda":
        raise InputError(
            "device is 'cuda', but this process sees no GPU. Use 'auto' or 'cpu', or on Ray give "
            "the parties a share of one with party_gpus."
        )
    return torch.device("cpu")
