"""The built-in defences, each a list of hooks."""

from flwr_vfl.defenses.baselines import LaplaceNoise, Sparsification, Vflip
from flwr_vfl.defenses.consensus import Consensus
from flwr_vfl.defenses.published import DescentPurification
from flwr_vfl.defenses.purification import SearchPurification
from flwr_vfl.defenses.quarantine import Quarantine
from flwr_vfl.hooks.server import Hook
