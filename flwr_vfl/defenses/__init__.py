"""RVFR's stages and the baselines, as hooks that can be recombined.

``defense="rvfr"`` is ``[Quarantine(), AutoencoderRecovery(), Purification(), Consensus()]``.
"""

from flwr_vfl.defenses.baselines import LaplaceNoise, Sparsification, Vflip
from flwr_vfl.defenses.consensus import Consensus
from flwr_vfl.defenses.purification import Purification
from flwr_vfl.defenses.quarantine import Quarantine
from flwr_vfl.defenses.range_check import RangeCheck
from flwr_vfl.defenses.recovery import AutoencoderRecovery

__all__ = [
    "AutoencoderRecovery",
    "Consensus",
    "LaplaceNoise",
    "Purification",
    "Quarantine",
    "RangeCheck",
    "Sparsification",
    "Vflip",
]
