"""Predict from a simulated job's folder, with its parties in this process."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from flwr.serverapp import Grid

from flwr_vfl.clients.model import Record
from flwr_vfl.clients.node import PartyNode
from flwr_vfl.clients.settings import Party, beyond_preset
from flwr_vfl.data.mismatches import explain_mismatch
from flwr_vfl.data.table import Table
from flwr_vfl.errors import InputError, explain_memory
from flwr_vfl.log import logger
from flwr_vfl.model_settings import OWN_FEATURES
from flwr_vfl.prediction.model import ServerModel
from flwr_vfl.prediction.predictor import GridPredictor, load_model
from flwr_vfl.prediction.settings import PredictionSettings
from flwr_vfl.settings import suggest
from flwr_vfl.simulation.job import INHERITED, as_party_keys
from flwr_vfl.simulation.parties import about_party, local_grid, own_logs, party_store
from flwr_vfl.simulation.runtimes.local import LocalGrid
from flwr_vfl.simulation.runtimes.threaded import ThreadedGrid
from flwr_vfl.store.layout import JobFolder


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
    return SimulatedPredictor(folder, parties, settings, one_call=True).predict(rows)


class Predictor:
    """A trained model that is loaded once and answers many times. Threads may share one.

    The arguments are those of `predict`. For parties on a Flower grid, use `on_grid`.
    ``docs/live-scoring.md`` describes ``deadline`` and ``cache_seconds``.
    """

    def __init__(self, folder: str | Path, parties: Mapping[str, object], **settings: Any) -> None:
        self._predictor: GridPredictor = SimulatedPredictor(folder, parties, settings)

    @classmethod
    def on_grid(cls, grid: Grid, *, store: str | Path, **settings: Any) -> Self:
        """Return a predictor that asks the parties on `grid`, as `predict_on_grid` does."""
        predictor = cls.__new__(cls)
        predictor._predictor = GridPredictor.load(grid, store, settings)
        return predictor

    @explain_memory()
    def predict(self, rows: object = None, **choices: Any) -> pd.DataFrame:
        """Return one prediction per row, with the columns of `predict`.

        Parameters
        ----------
        rows
            As for `predict`, or a list of ids, or a list with a dict of cells for each row.
        **choices
            ``certify``, ``explain`` or ``deadline``, for this call alone.
        """
        return self._predictor.predict(rows, **choices)

    @explain_memory()
    def prefetch(self, rows: object) -> None:
        """Cache the parties' answers for the ids of `rows`, so that scoring them asks nobody."""
        self._predictor.prefetch(rows)


class SimulatedPredictor(GridPredictor):
    """Has the parties of a simulated job in this process, and so can show their own warnings."""

    def __init__(
        self,
        folder: str | Path,
        parties: Mapping[str, object],
        settings: Mapping[str, Any],
        one_call: bool = False,
    ) -> None:
        folder = Path(folder).expanduser()
        keys = {"matching": "plain", "continue_without": False, "model": model_name(folder)}
        keys |= settings
        for_all = as_party_keys(keys.pop("party", {}))
        options = PredictionSettings.parse(keys, "predict()")
        model = load_model(JobFolder(folder).server, options)
        if not parties:
            raise InputError("There is no party to predict from. Give at least one.")
        common = {k: getattr(options, k) for k in INHERITED if k in options.model_fields_set}
        nodes = self._nodes = [
            _stored_party(folder, model, name, common, for_all | as_party_keys(party))
            for name, party in parties.items()
        ]
        grid = local_grid(nodes, ThreadedGrid if options.deadline else LocalGrid)
        super().__init__(grid, JobFolder(folder).server, model, options, parties, one_call)
        self._is_first_call = True

    def read(self, rows: object) -> Table:
        """Return the rows to score: by default, every id that any party has."""
        dataset = self.model.settings.dataset
        return _every_id(self._nodes, dataset) if rows is None else super().read(rows)

    def predict(self, rows: object, **choices: Any) -> pd.DataFrame:
        """Return one prediction per row, and log the warnings of all sides."""
        table, is_first, self._is_first_call = self.read(rows), self._is_first_call, False
        if is_first and OWN_FEATURES in self.model.manifest.parties and not table.has_features:
            logger.warning("The label holder's own features are missing. Give them with --rows.")
        # It takes time for all of a party's rows, and not only for those that are scored.
        for node in self._nodes if is_first and not self.options.deadline else ():
            _warn_of_near_misses(table, node, self.model.settings.dataset)
        with self._own_logs():
            return self.score(table, **choices).logged()

    def prefetch(self, rows: object) -> None:
        """Cache the parties' answers for these ids."""
        with self._own_logs():
            super().prefetch(rows)

    def prepare(self) -> dict[str, str]:
        """Have every party read its file and load its model."""
        with own_logs({node.name: node.store for node in self._nodes}):
            return super().prepare()

    @contextmanager
    def _own_logs(self) -> Iterator[None]:
        with own_logs({node.name: node.store for node in self._nodes}) as notes:
            yield
        for note in notes:
            logger.warning("%s", note)


def model_name(folder: Path) -> str:
    """Return the name of the one model in a simulated job's folder."""
    for name in JobFolder(folder).holder.model_names():
        return name
    raise InputError(f"{folder} holds no trained model. Give the folder that train wrote.")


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
    store = party_store(folder, name)
    if not store.files.model(manifest.model).folder.is_dir():
        raise InputError(
            f"{store.folder} does not hold the party '{name}' of this model. Restore it from the "
            "same training, or leave the party out."
        )
    record, _ = Record.load(store.files.model(manifest.model).folder)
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
        raise InputError(about_party(node.name, str(error), error.key)) from None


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
