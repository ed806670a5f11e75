"""Predict from a simulated job's folder, with its parties in this process."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from flwr.serverapp import Grid
from torch import Tensor

from flwr_vfl.clients.model import Record
from flwr_vfl.clients.node import PartyNode
from flwr_vfl.clients.settings import Party, beyond_preset
from flwr_vfl.clients.store import Store
from flwr_vfl.data.mismatches import explain_mismatch
from flwr_vfl.data.table import Table
from flwr_vfl.errors import InputError, explain_memory
from flwr_vfl.jobs.job import INHERITED, as_party_keys
from flwr_vfl.jobs.simulation import about_party, local_grid, own_logs, party_store
from flwr_vfl.log import logger
from flwr_vfl.settings import suggest
from flwr_vfl.strategies.model import ServerModel
from flwr_vfl.strategies.prediction import GridPredictor, load_model
from flwr_vfl.strategies.settings import OWN_FEATURES, PredictionSettings


@explain_memory()
def predict(
    folder: str | Path, parties: Mapping[str, object], *, rows: object = None, **settings: Any
) -> pd.DataFrame:
    """Return one prediction per row, from the model that `train` wrote into `folder`.

    The columns are ``id``, ``prediction``, ``probability``, ``missing``, ``suspects``, and with
    ``certify=True``, ``certified``. Class labels are text, as the labels spelt them.

    Parameters
    ----------
    parties : mapping
        By name, each party's new data, or a `Party` with settings that differ from its stored
        ones. A party that is left out, or lacks a row, is named under ``missing``.
    rows : optional
        A path, DataFrame or array with the ids to score and the label holder's own features.
        By default, every id that any of `parties` has.
    **settings
        The prediction keys in ``docs/settings.md``, such as ``certify`` and ``threshold``.
    """
    return Predictor(folder, parties, **settings).predict(rows)


class Predictor:
    """A trained model that is loaded once and answers many times. Threads may share one.

    The arguments are those of `predict`. For parties on a Flower grid, use `on_grid`.
    """

    _source: "_SimulatedParties | GridPredictor"

    def __init__(self, folder: str | Path, parties: Mapping[str, object], **settings: Any) -> None:
        self._source = _SimulatedParties(Path(folder).expanduser(), parties, settings)

    @classmethod
    def on_grid(cls, grid: Grid, *, store: str | Path, **settings: Any) -> Self:
        """Return a predictor that asks the parties on `grid`, as `predict_on_grid` does."""
        predictor = cls.__new__(cls)
        predictor._source = GridPredictor.load(grid, store, settings)
        return predictor

    @explain_memory()
    def predict(self, rows: object = None) -> pd.DataFrame:
        """Return one prediction per row. `rows` is as for `predict`, or a list of ids."""
        return self._source.predict(rows)


class _SimulatedParties:
    def __init__(
        self, folder: Path, parties: Mapping[str, object], settings: dict[str, Any]
    ) -> None:
        defaults = {"matching": "plain", "continue_without": False, "model": model_name(folder)}
        for_all = as_party_keys(settings.pop("party", {}))
        options = PredictionSettings.parse(defaults | settings, "predict()")
        model = load_model(folder / "server", options)
        if not parties:
            raise InputError("There is no party to predict from. Give at least one.")
        common = {k: getattr(options, k) for k in INHERITED if k in options.model_fields_set}
        self._nodes = [
            _stored_party(folder, model, name, common, for_all | as_party_keys(party))
            for name, party in parties.items()
        ]
        self._predictor = GridPredictor(local_grid(self._nodes), model, options, parties)

    def predict(self, rows: object) -> pd.DataFrame:
        model, nodes = self._predictor.model, self._nodes
        dataset = model.settings.dataset
        table = _every_id(nodes, dataset) if rows is None else self._predictor.read(rows)
        if OWN_FEATURES in model.manifest.parties and not table.has_features:
            logger.warning("The label holder's own features are missing. Give them with --rows.")
        for node in nodes:
            _warn_of_near_misses(table, node, dataset)
        with own_logs({node.name: node.store for node in nodes}) as notes:
            frame = self._predictor.score(table)
        for note in notes:
            logger.warning("%s", note)
        return frame


def model_name(folder: Path) -> str:
    """Return the name of the one model in a simulated job's folder."""
    for manifest in sorted(folder.glob("server/models/*/manifest.json")):
        return manifest.parent.name
    raise InputError(f"{folder} holds no trained model. Give the folder that train wrote.")


class _SharedStore(Store):
    """Keeps its match in memory, because a prediction that ends deletes all that are on disk."""

    def save_match(self, token: str, fields: dict[str, Any], rows: Tensor) -> None:
        self._match = fields, rows

    def load_match(self, token: str) -> tuple[dict[str, Any], Tensor]:
        return self._match


def _stored_party(
    folder: Path, model: ServerModel, name: str, common: Mapping[str, Any], keys: Mapping[str, Any]
) -> PartyNode:
    """Return a party of a finished job, with its stored settings under its own `keys`.

    As in training, the label holder's `common` keys reach it only where it did not differ. The
    device always does, since this machine may lack the one that it trained on.
    """
    manifest, dataset = model.manifest, model.settings.dataset
    if name not in manifest.weights:
        raise InputError(
            f"The model in {folder} has no party {name!r:.80}. "
            f"{suggest(name, list(manifest.weights))} Name a file's party as in --party NAME=FILE."
        )
    store = _SharedStore(party_store(folder, name).folder)
    if not store.model_folder(manifest.model).is_dir():
        raise InputError(
            f"{store.folder} does not hold the party '{name}' of this model. Restore it from the "
            "same training, or leave the party out."
        )
    record, _ = Record.load(store.model_folder(manifest.model))
    differed = {key for key in common if record.settings.get(key) != manifest.settings.get(key)}
    inherited = {key: common[key] for key in common.keys() - (differed - {"device"})}
    party = Party.parse(
        beyond_preset(record.settings) | inherited | dict(keys), f"the party '{name}'"
    )
    data = party.datasets.get(dataset) if isinstance(party.data, Mapping) else party.data
    if data is None:
        raise InputError(f"The party '{name}' has no data set '{dataset}'. Give its data.")
    party = party.model_copy(update={"data": {dataset: data}})
    return PartyNode(name, party, store, resident=True)


def _table_of(node: PartyNode, dataset: str) -> Table:
    try:
        return node.dataset(dataset).table
    except InputError as error:
        raise InputError(about_party(node.name, str(error))) from None


def _warn_of_near_misses(rows: Table, node: PartyNode, dataset: str) -> None:
    held = _table_of(node, dataset)
    lacking = rows.take(np.flatnonzero(~pd.Index(rows.ids).isin(held.ids)))
    if why := explain_mismatch(lacking, held, "the rows to score"):
        logger.warning("%s: %s", node.name, why)


def _every_id(nodes: list[PartyNode], dataset: str) -> Table:
    written: dict[str, str] = {}
    for node in nodes:
        table = _table_of(node, dataset)
        for id_, spelling in zip(table.ids, table.written_ids, strict=True):
            written.setdefault(id_, spelling)
    ids, spellings = (np.array(list(part), dtype=object) for part in (written, written.values()))
    return Table("the parties' ids", ids, spellings, np.arange(len(ids)))
