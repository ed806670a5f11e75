"""The ServerApp of a deployment, and the file on the label holder's disk that describes it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from pydantic import Field, PositiveFloat, PositiveInt

from flwr_vfl import storage
from flwr_vfl.data.writing import csv_bytes
from flwr_vfl.errors import InputError
from flwr_vfl.log import logger
from flwr_vfl.protocol.messages import Name
from flwr_vfl.settings import Settings, beside, read_toml, suggest
from flwr_vfl.strategies.prediction import predict_on_grid
from flwr_vfl.strategies.settings import DEFAULT_ROUNDS, Names, PredictionSettings, StrategySettings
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

    @property
    def label_files(self) -> dict[str, str]:
        """The labels file of each data set."""
        return {"train": self.labels} if isinstance(self.labels, str) else self.labels


class Order(Settings):
    """What run config may choose. It reaches every node, so it holds names and nothing else."""

    action: Literal["train", "predict"] = "train"
    model: Name | None = None
    dataset: Name | None = None


def server_app() -> ServerApp:
    """Return a ServerApp that trains or predicts as the label holder's own file says.

    The file is ``label-holder.toml`` in the SuperLink's working directory, or else the one that
    the environment variable ``FLWR_VFL_LABEL_HOLDER`` names. It is read anew by every run. The
    run config's ``action`` is ``"train"`` or ``"predict"``, and its ``model`` and ``dataset``
    replace the file's unless they are empty.
    """
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        path = Path(os.environ.get(FILE_VARIABLE, DEFAULT_FILE)).expanduser().absolute()
        if not path.is_file():
            raise InputError(
                f"{path} does not exist. Start the SuperLink in the folder that has "
                f"{DEFAULT_FILE}, or with its path in {FILE_VARIABLE}."
            )
        chosen = {k: v for k, v in context.run_config.items() if k in Order.model_fields and v}
        order = Order.parse(chosen, "the run config")
        names = order.model_dump(exclude={"action"}, exclude_none=True)
        holder = LabelHolderFile.parse(read_toml(path) | names, str(path))
        (_train if order.action == "train" else _predict)(grid, holder, path)

    return app


def _train(grid: Grid, holder: LabelHolderFile, path: Path) -> None:
    strategy = VerticalStrategy(
        labels=_listed(holder.label_files, holder.dataset, "labels", path),
        parties=holder.parties,
        store=beside(path, holder.store),
        **{name: getattr(holder, name) for name in StrategySettings.model_fields},
    )
    strategy.start(grid, num_rounds=holder.rounds, timeout=holder.timeout)
    metrics = strategy.metrics
    for note in metrics["notes"]:
        logger.info("Note: %s", note)
    for name, party in metrics["parties"].items():
        if "check" in party:
            logger.info("%s: %s", name, party["check"])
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


def _predict(grid: Grid, holder: LabelHolderFile, path: Path) -> None:
    store, settings = beside(path, holder.store), prediction_keys(holder, path)
    rows = _listed(holder.rows, holder.dataset, "rows", path)
    frame = predict_on_grid(grid, store=store, rows=rows, **settings)
    out = store / "predictions" / holder.model / f"{holder.dataset}.csv"
    storage.write_bytes(out, csv_bytes(frame), private=False)
    incomplete = int((frame["missing"] != "").sum())
    logger.info("Wrote %d predictions to %s; %d lack a party.", len(frame), out, incomplete)


def _listed(files: Mapping[str, str], dataset: str, key: str, path: Path) -> Path:
    if dataset not in files:
        fix = suggest(dataset, list(files)) if files else f'Add {dataset} = "FILE" under [{key}].'
        raise InputError(f"{path}: '{key}' lists no data set '{dataset}'. {fix}")
    return beside(path, files[dataset])
