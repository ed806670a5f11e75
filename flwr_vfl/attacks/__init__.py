"""Adversarial parties and servers, built on the same hooks that users have.

Name one in a party's ``hooks`` as ``flwr_vfl.attacks:Swap``. Parties that are given the same
attack with the same settings collude: they choose the same rows and the same target.
"""

from flwr_vfl.attacks.backdoors import BadVfl, GradientReplacement, ReservedLevel, Villain
from flwr_vfl.attacks.lies import Noise, Scale, SignFlip, Skew, Swap, Withhold
from flwr_vfl.attacks.white_box import Fgsm, WhiteBox

__all__ = [
    "BadVfl",
    "Fgsm",
    "GradientReplacement",
    "Noise",
    "ReservedLevel",
    "Scale",
    "SignFlip",
    "Skew",
    "Swap",
    "Villain",
    "WhiteBox",
    "Withhold",
]
