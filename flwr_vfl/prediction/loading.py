"""Load a stored model for predictions, and check their settings against it."""

import contextlib
from pathlib import Path

from flwr_vfl.errors import InputError
from flwr_vfl.model_settings import StrategySettings
from flwr_vfl.prediction.model import Manifest, ServerModel
from flwr_vfl.prediction.settings import PredictionSettings
from flwr_vfl.settings import suggest
from flwr_vfl.store.layout import HolderStore
from flwr_vfl.transport.lookups import LookupPlan
from flwr_vfl.transport.settings import CONNECTION


def lookup_plan(
    store: Path, manifest: Manifest, settings: StrategySettings, cache_seconds: float = 0
) -> LookupPlan:
    """Return how to ask the parties of a model in the label holder's `store`."""
    return LookupPlan(
        store=store,
        halves={party: manifest.half_of(party) for party in manifest.weights},
        widths=manifest.blocks,
        weights=manifest.weights,
        dataset=settings.dataset,
        matching=settings.matching,
        precision=settings.precision,
        cache_seconds=cache_seconds,
    )


def parties_in(store: Path) -> set[str]:
    """Return the parties of all models in the label holder's `store`."""
    parties: set[str] = set()
    for folder in HolderStore(store).model_folders():
        with contextlib.suppress(InputError):
            parties.update(Manifest.load(folder).weights)
    return parties


def check_names(options: PredictionSettings, parties: set[str]) -> None:
    """Refuse settings that name anyone but these `parties`."""
    for key, names in (("without", options.without), ("optional", options.optional)):
        for name in set(names) - parties:
            raise InputError(f"'{key}' names no party {name!r:.80}. {suggest(name, [*parties])}")


def load_model(store: Path, options: PredictionSettings) -> ServerModel:
    """Return the stored model with the settings that a prediction may change."""
    # The training's cut-off is not that of new rows.
    given = options.model_fields_set | CONNECTION | {"until"}
    changed = given & StrategySettings.model_fields.keys()
    overrides = {name: getattr(options, name) for name in changed}
    model = ServerModel.load(HolderStore(store).model(options.model).folder, overrides)
    check_columns(model, options)
    return model


def check_columns(model: ServerModel, options: PredictionSettings) -> None:
    """Refuse to add columns that this model cannot give."""
    if options.certify and model.tolerated_liars is None:
        raise InputError(
            "Certificates need parties with levels and at most 10,000 combinations of messages a "
            "row, or a scorecard, or a classification model trained with the defence 'rvfr'. "
            "Predict without certify, or train again."
        )
