"""How much to run, and the job that each method makes of it."""

from dataclasses import dataclass
from typing import Any

from simulations.rvfr_paper.paper import PAPER_METHODS, Recipe


@dataclass(frozen=True)
class Preset:
    """The size of the experiments. `epochs` and the optimiser are the paper's methods' alone."""

    train_rows: int
    test_rows: int
    epochs: int | None
    optimizer: str
    learning_rate: float
    seeds: tuple[int, ...]

    def job_keys(self, recipe: Recipe, method: str) -> dict[str, Any]:
        """Return a job's keys, but for its data. Our two methods take the epoch schedule."""
        if method not in PAPER_METHODS:
            return {"defense": method, "schedule": "epoch", "party": recipe.party}
        descent = {"optimizer": self.optimizer, "learning_rate": self.learning_rate}
        # The gradients are those of a batch's mean loss, and the variance is for one row's own.
        variance = recipe.variance / recipe.batch_size**2
        hooks = {
            "laplace": [{"use": "laplace", "settings": {"variance": variance}}],
            "sparsify": [{"use": "sparsify", "settings": {"sparsity": recipe.sparsity}}],
        }
        return descent | {
            "defense": method if method == "rvfr-paper" else "none",
            "hooks": hooks.get(method, []),
            "party": recipe.party | descent | {"rotation": "none"},
            "schedule": "batch",
            "batch_size": recipe.batch_size,
            "rounds": self.epochs or recipe.epochs,
            "early_stopping": 0,
            "wire": "lossless",
        }


PRESETS = {
    # The paper's SGD would have learned next to nothing after so few epochs.
    "quick": Preset(5_000, 2_000, 10, "adam", 2e-3, (0,)),
    "full": Preset(60_000, 40_000, None, "sgd", 0.01, (0, 1, 2)),
}
