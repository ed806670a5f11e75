"""Random streams derived from a secret, so that every draw can be repeated after a restart."""

import hashlib
import hmac
import json
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive_key(secret: bytes, *purpose: str | int) -> bytes:
    """Return 32 bytes that reveal nothing of `secret` or of any other purpose's key."""
    return hmac.digest(secret, json.dumps(purpose).encode(), hashlib.sha256)


def derive_seed(secret: bytes, *purpose: str | int) -> int:
    """Return a seed for torch. Its CPU generator keeps 32 bits, too few to guard a secret."""
    return int.from_bytes(derive_key(secret, *purpose)[:7])


def derive_generator(secret: bytes, *purpose: str | int) -> torch.Generator:
    """Return a CPU generator for `purpose`."""
    return torch.Generator().manual_seed(derive_seed(secret, *purpose))


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global stream, which dropout and initialisers draw from, and restore it after."""
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        torch.cuda.init()
        generators.append(torch.cuda.default_generators[device.index or 0])
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
