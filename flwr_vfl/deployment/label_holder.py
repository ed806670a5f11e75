"""The file on a deployed label holder's disk, and the runs that it describes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid
from pydantic import Field, PositiveFloat, PositiveInt

from flwr_vfl.data.writing import csv_bytes
from flwr_vfl.errors import InputError
from flwr_vfl.evaluation.comparison import EVERY_PARTY, Candidate, compare, describe
from flwr_vfl.evaluation.diagnostics import checks_in_words
from flwr_vfl.log import logger
from flwr_vfl.model_settings import DEFAULT_ROUNDS, Names, StrategySettings
from flwr_vfl.prediction.endpoint.settings import EndpointSettings
from flwr_vfl.prediction.predictor import GridPredictor, predict_on_grid
from flwr_vfl.prediction.settings import PredictionSettings
from flwr_vfl.settings import beside, suggest
from flwr_vfl.store import storage
from flwr_vfl.store.layout import HolderStore
from flwr_vfl.strategies.vertical import VerticalStrategy

FILE_VARIABLE = "FLWR_VFL_LABEL_HOLDER"
DEFAULT_FILE = "label-holder.toml"

# Who may answer, and how, is the same for a prediction. How long it waits is its own choice.
_ALSO_FOR_PREDICTIONS = {"matching", "pins", "device", "timeout"}


class LabelHolderFile(StrategySettings):
    """The keys of ``label-holder.toml``: the strategy's settings, and where things lie.

    Attributes
    ----------
    labels : str or dict
        The labels file, or one for each data set to train on.
    rows : dict
        For each data set to predict, the file with its ids and the label holder's own features.
    predict : dict
        The settings of predictions.
    """

    parties: Names
    store: str
    labels: str | dict[str, str]
    rows: dict[str, str] = Field(default_factory=dict)
    rounds: PositiveInt = DEFAULT_ROUNDS
    timeout: PositiveFloat = 3600
    predict: dict[str, Any] = Field(default_factory=dict)
    endpoint: EndpointSettings | None = None

    @property
    def label_files(self) -> dict[str, str]:
        """The labels file of each data set."""
        return {"train": self.labels} if isinstance(self.labels, str) else self.labels


def train(grid: Grid, holder: LabelHolderFile, path: Path) -> None:
    """Train the model that the file at `path` describes, and log its scores."""
    settings = {name: getattr(holder, name) for name in StrategySettings.model_fields}
    if holder.pins.keys() >= set(holder.parties):
        # A partner that has left keeps its pin, for the models that still have it.
        settings["pins"] = {party: holder.pins[party] for party in holder.parties}
    strategy = VerticalStrategy(
        labels=_listed(holder.label_files, holder.dataset, "labels", path),
        parties=holder.parties,
        store=beside(path, holder.store),
        **settings,
    )
    strategy.start(grid, num_rounds=holder.rounds, timeout=holder.timeout)
    metrics = strategy.metrics
    for note in metrics["notes"]:
        logger.info("Note: %s", note)
    for sentence in checks_in_words(metrics):
        logger.info("%s", sentence)
    scores, uncorrected = (
        ", ".join(f"{name} {value:.3f}" for name, value in metrics.get(key, {}).items())
        for key in ("test", "test_uncorrected")
    )
    if uncorrected:
        logger.info("Test scores without the defence's corrections: %s", uncorrected)
    logger.info(
        "Trained the model '%s' in %d exchanges. Test: %s",
        holder.model,
        metrics["exchanges"],
        scores or "no scores",
    )


def prediction_keys(holder: LabelHolderFile, path: Path) -> dict[str, Any]:
    """Return the checked keys of a prediction by the label holder whose file is `path`."""
    for key in holder.predict.keys() & {"model", "dataset"}:
        raise InputError(f"{path}: '{key}' cannot be under [predict]. Give it in the run config.")
    keys = holder.model_dump(include=_ALSO_FOR_PREDICTIONS) | holder.predict
    PredictionSettings.parse(keys, f"{path}, under [predict]")
    return keys | {"model": holder.model, "dataset": holder.dataset}


def predict(grid: Grid, holder: LabelHolderFile, path: Path) -> None:
    """Score the data set that the file at `path` names, into the label holder's store."""
    store, settings = beside(path, holder.store), prediction_keys(holder, path)
    rows = _listed(holder.rows, holder.dataset, "rows", path)
    frame = predict_on_grid(grid, store=store, rows=rows, **settings)
    out = HolderStore(store).prediction(holder.model, holder.dataset)
    # `flwr-vfl forget` must not write an older file over this one.
    with storage.locked(HolderStore(store).predictions_lock):
        storage.write_bytes(out, csv_bytes(frame), private=False)
    incomplete = int((frame["missing"] != "").sum())
    counts = f"{incomplete} lack a party, and {frame['prediction'].isna().sum()} are empty"
    logger.info("Wrote %d predictions to %s; %s.", len(frame), out, counts)


def evaluate(grid: Grid, holder: LabelHolderFile, path: Path, against: str | None) -> None:
    """Score the model on a data set's labels, into the store. `against` names a second model."""
    store, keys = beside(path, holder.store), prediction_keys(holder, path)
    labels = _listed(holder.label_files, holder.dataset, "labels", path)
    earlier = [beside(path, file) for file in holder.label_files.values()]
    keys |= EVERY_PARTY
    candidates = [
        Candidate(GridPredictor.load(grid, store, own, one_call=True), store, earlier)
        for own in ([keys, keys | {"model": against}] if against else [keys])
    ]
    result, names = compare(labels, *candidates), [c.predictor.options.model for c in candidates]
    out = HolderStore(store).prediction(names[0], holder.dataset).with_suffix(".json")
    storage.save_json(out, "comparison", result)
    for line in describe(result, [f"'{name}'" for name in names]):
        logger.info("%s", line)
    logger.info("All figures are in %s", out)


def _listed(files: Mapping[str, str], dataset: str, key: str, path: Path) -> Path:
    if dataset not in files:
        fix = suggest(dataset, list(files)) if files else f'Add {dataset} = "FILE" under [{key}].'
        raise InputError(f"{path}: '{key}' lists no data set '{dataset}'. {fix}")
    return beside(path, files[dataset])
