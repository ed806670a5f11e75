"""The clients that the attacks are run against, each holding whole images."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from flwr_vfl.audit.privacy.replay import Capture, class_labels, replay
from flwr_vfl.audit.privacy.subjects import Subject
from flwr_vfl.clients.settings import PartySettings
from flwr_vfl.data.sources.reading import read_table
from flwr_vfl.devices import DeviceName
from simulations.privacy.bench import Images


def one_conv(shape: Sequence[int], width: int) -> nn.Module:
    """Return a client whose embedding is the feature map of one convolution."""
    return nn.Sequential(nn.Conv2d(shape[0], 4 * shape[0], 3, padding=1), nn.ReLU(), nn.Flatten())


def pooled_conv(shape: Sequence[int], width: int) -> nn.Module:
    """Return a client whose embedding is a pooled feature map."""
    return nn.Sequential(
        nn.Conv2d(shape[0], 8, 3, padding=1), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()
    )


def one_dense(shape: Sequence[int], width: int) -> nn.Module:
    """Return the client of the lemmas: a single dense layer."""
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), width))


CLIENTS: dict[str, dict[str, Any]] = {
    "conv": {"bottom": one_conv, "rotation": "none"},
    "conv-pool": {"bottom": pooled_conv, "rotation": "none"},
    "mlp": {"bottom": "mlp", "rotation": "none"},
    "mixer": {"bottom": "mixer", "rotation": "none"},
    "cnn-rotated": {"bottom": {"use": "cnn", "settings": {"channels": 8}}, "rotation": "cut"},
    "mlp-rotated": {"bottom": "mlp", "rotation": "input"},
    "mixer-rotated": {"bottom": "mixer", "rotation": "input"},
}


def client(images: Images, rows: int | None, **settings: Any) -> Subject:
    """Return a party with the first `rows` of the published training rows, or with every image."""
    count = len(images.pixels) if rows is None else min(rows, images.known)
    ids = np.char.zfill(np.arange(count).astype(str), 6)
    party = PartySettings.parse({"levels": "off"} | settings, "the client")
    table = read_table((ids, images.pixels[:count]), party)
    return Subject("client", party, table, torch.from_numpy(images.classes[:count]))


def trained(subject: Subject, rounds: int, seed: int, device: DeviceName, **keys: Any) -> Capture:
    """Return the record of an honest training on all of the subject's rows."""
    keys = {"schedule": "epoch"} | keys
    keys |= class_labels(subject, {"train": torch.arange(len(subject))})
    keys |= {"rounds": rounds, "seed": seed, "device": device}
    return replay([subject], keys).captures[subject.name]
