"""The hooks that the settings name."""

from flwr_vfl.defenses.baselines import LaplaceNoise, Sparsification, Vflip
from flwr_vfl.defenses.consensus import Consensus
from flwr_vfl.defenses.published import DescentPurification
from flwr_vfl.defenses.purification import SearchPurification
from flwr_vfl.defenses.quarantine import Quarantine
from flwr_vfl.hooks.server import Hook
from flwr_vfl.strategies.settings import StrategySettings

BUILT_IN_HOOKS = {"laplace": LaplaceNoise, "sparsify": Sparsification, "quarantine": Quarantine}


def build_hooks(settings: StrategySettings) -> list[Hook]:
    """Return the user's hooks, then the defence's, so that a certificate has the last word."""
    defense: list[Hook] = []
    match settings.defense:
        case "rvfr":
            liars = settings.liars
            defense = [Quarantine(), SearchPurification(liars), Consensus(liars, settings.overrule)]
        case "rvfr-paper" | "rvfr-converged":
            defense = [Quarantine(), DescentPurification(paper=settings.defense == "rvfr-paper")]
        case "laplace":
            defense = [LaplaceNoise()]
        case "sparsify":
            defense = [Sparsification()]
        case "vflip":
            defense = [Vflip()]
    return [hook.build(Hook, built_in=BUILT_IN_HOOKS) for hook in settings.hooks] + defense
