"""Limits on what embeddings and gradients reveal: rotations, noise and label flips.

`rotate` and `InvariantAdam` are public. They work on any torch module, and need neither Flower nor
the rest of this library. They are imported on first use, so that importing this package does not
import torch.
"""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from flwr_vfl.privacy.invariant_adam import InvariantAdam as InvariantAdam
    from flwr_vfl.privacy.orthogonal import rotate as rotate

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"invariant_adam": ["InvariantAdam"], "orthogonal": ["rotate"]}
)
