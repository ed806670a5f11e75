"""Predict from a simulated job's folder, with its parties in this process."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from flwr.serverapp import Grid

from flwr_vfl.clients.model import Record
from flwr_vfl.clients.node import PartyNode
from flwr_vfl.clients.settings import Party, beyond_preset
from flwr_vfl.data.ids import normalize_id
from flwr_vfl.data.mismatches import explain_mismatch
from flwr_vfl.data.table import Table
from flwr_vfl.errors import InputError, explain_memory
from flwr_vfl.log import logger
from flwr_vfl.model_settings import OWN_FEATURES
from flwr_vfl.prediction.failures import named_flags
from flwr_vfl.prediction.loading import load_model, parties_in
from flwr_vfl.prediction.model import ServerModel
from flwr_vfl.prediction.predictor import GridPredictor, Scores
from flwr_vfl.prediction.settings import PredictionSettings
from flwr_vfl.settings import suggest
from flwr_vfl.simulation.job import INHERITED, as_party_keys
from flwr_vfl.simulation.parties import about_party, local_grid, own_logs, party_store
from flwr_vfl.simulation.runtimes.local import LocalGrid
from flwr_vfl.simulation.runtimes.threaded import ThreadedGrid
from flwr_vfl.store.layout import JobFolder
from flwr_vfl.store.promotions import load_promotions, promoted


@explain_memory()
def predict(
    folder: str | Path, parties: Mapping[str, object], *, rows: object = None, **settings: Any
) -> pd.DataFrame:
    """Return one prediction per row, from the model that `train` wrote into `folder`.

    The columns are ``id``, ``prediction``, ``probability``, ``missing``, ``suspects``, ``failed``,
    and with ``certify=True``, ``certified``. Class labels are text, as the labels spelt them. A
    row that no side holds has no prediction.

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
    ``docs/settings.md`` describes ``deadline`` and ``cache_seconds``.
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
        known: Iterable[str] = (),
    ) -> None:
        folder = Path(folder).expanduser()
        # Without a deadline a party here can fail only by a mistake, which its owner should see.
        tolerant = bool(settings.get("deadline"))
        keys = {"matching": "plain", "continue_without": tolerant, "model": model_name(folder)}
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
        super().__init__(grid, JobFolder(folder).server, model, options, parties, one_call, known)
        self._is_first_call = True
        self._spellings: dict[str, tuple[Table, dict[str, int]]] = {}

    @classmethod
    def in_use(
        cls, folder: Path, parties: Mapping[str, object], settings: Mapping[str, Any]
    ) -> Self:
        """Return a predictor for the job that is promoted in `folder`, or else for its own.

        `parties` may have those of any job that was promoted there.
        """
        store = JobFolder(folder.expanduser()).server
        own = parties_in(store)
        jobs = [(store / one.job).resolve() for one in load_promotions(store) if one.job]
        known = own.union(*(parties_in(JobFolder(job).server) for job in jobs))
        job = jobs[-1] if (promotion := promoted(store)) and promotion.job else folder
        needed = parties_in(JobFolder(job.expanduser()).server)
        for name in needed - own - parties.keys():
            raise InputError(
                f"The promoted model in {job} has the party '{name}'. Start the endpoint with its "
                "file under --party."
            )
        given = {name: party for name, party in parties.items() if name not in known - needed}
        predictor = cls(job, given, settings, known=known)
        predictor.home = store
        return predictor

    def read(self, rows: object) -> Table:
        """Return the rows to score: by default, every id that any party has."""
        dataset = self.model.settings.dataset
        return _every_id(self._nodes, dataset) if rows is None else super().read(rows)

    def predict(self, rows: object, **choices: Any) -> pd.DataFrame:
        """Return one prediction per row, and log the warnings of all sides."""
        table, is_first, self._is_first_call = self.read(rows), self._is_first_call, False
        if is_first and OWN_FEATURES in self.model.manifest.parties and not table.has_features:
            logger.warning("The label holder's own features are missing. Give them with --rows.")
        with own_logs({node.name: node.store for node in self._nodes}):
            return self.score(table, **choices).logged()

    def score(self, table: Table, **choices: Any) -> Scores:
        """Score rows. The notes also have the parties' own, and ids that nearly match theirs."""
        offsets = [node.store.log_size for node in self._nodes]
        scores = super().score(table, **choices)
        names, frame = [node.name for node in self._nodes], scores.frame
        lacking = named_flags(names, frame["missing"]) & ~named_flags(names, frame["failed"])
        for node, offset, rows in zip(self._nodes, offsets, lacking.T, strict=True):
            notes = [entry["text"] for entry in node.store.read_log("note", offset)]
            if rows.any() and node.name in self.parties:
                notes.append(self._near_misses(table.take(np.flatnonzero(rows)), node))
            scores.notes += [f"{node.name}: {note}" for note in notes if note]
        return scores

    def _near_misses(self, lacking: Table, node: PartyNode) -> str | None:
        """Return why these ids nearly match a party's, if they do."""
        try:
            held = node.dataset(self.model.settings.dataset).table
        except InputError:
            return None
        if not self._one_call:
            # A live call must not take time for all of a party's rows.
            if self._spellings.get(node.name, [None])[0] is not held:
                rows = {normalize_id(id_): row for row, id_ in enumerate(held.ids)}
                self._spellings[node.name] = held, rows
            rows = self._spellings[node.name][1]
            alike = {rows[form] for form in map(normalize_id, lacking.ids) if form in rows}
            if not alike:
                return None
            held = held.take(np.array(sorted(alike)))
        return explain_mismatch(lacking, held, "the rows to score")

    def prefetch(self, rows: object) -> None:
        """Cache the parties' answers for these ids."""
        with own_logs({node.name: node.store for node in self._nodes}) as notes:
            super().prefetch(rows)
        for note in notes:
            logger.warning("%s", note)

    def prepare(self) -> None:
        """Have every party read its file and load its model."""
        with own_logs({node.name: node.store for node in self._nodes}):
            super().prepare()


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
    if not (half := store.files.model(manifest.half_of(name)[0]).folder).is_dir():
        raise InputError(
            f"{store.folder} does not hold the party '{name}' of this model. Restore it from the "
            "same training, or leave the party out."
        )
    record, _ = Record.load(half)
    differed = {key for key in common if record.settings.get(key) != manifest.settings.get(key)}
    inherited = {key: common[key] for key in common.keys() - (differed - {"device", "until"})}
    inherited.setdefault("until", None)  # The training's cut-off is not that of new data.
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


def _every_id(nodes: list[PartyNode], dataset: str) -> Table:
    written: dict[str, str] = {}
    for node in nodes:
        table = _table_of(node, dataset)
        for id_, spelling in zip(table.ids, table.written_ids, strict=True):
            written.setdefault(id_, spelling)
    ids, spellings = (np.array(list(part), dtype=object) for part in (written, written.values()))
    return Table("the parties' ids", ids, spellings, np.arange(len(ids)))
