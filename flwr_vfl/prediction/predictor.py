"""Score new rows with a stored model, over any Flower grid."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from flwr.serverapp import Grid

from flwr_vfl.data.sources.lists import as_source
from flwr_vfl.data.sources.reading import read_table
from flwr_vfl.data.table import Table
from flwr_vfl.errors import InputError, PartyError, explain_memory
from flwr_vfl.log import logger
from flwr_vfl.model_settings import StrategySettings
from flwr_vfl.prediction.drift import DriftMonitor, Tallies
from flwr_vfl.prediction.model import ServerModel
from flwr_vfl.prediction.scoring import Scorer
from flwr_vfl.prediction.settings import PredictionSettings
from flwr_vfl.settings import suggest
from flwr_vfl.store.layout import HolderStore
from flwr_vfl.transport.dispatch import Dispatcher
from flwr_vfl.transport.federation import AbsentError, Federation
from flwr_vfl.transport.lookups import LookupPlan, Lookups
from flwr_vfl.transport.rows import MAX_CACHED_IDS, Ids, PartyRows
from flwr_vfl.transport.settings import CONNECTION

# Other calls wait while a part of a prefetch is decrypted.
_PREFETCH_IDS = 2000
_PER_CALL = {"certify", "explain", "deadline"}


@dataclass
class Scores:
    """One call's predictions, and what else its caller may want to know.

    Attributes
    ----------
    row_notes, party_notes : list of str
        Warnings about the label holder's rows, which may quote them, and about the answers.
    answered : list of str
        The parties that were asked, and answered.
    failures : dict
        For each party that gave no answer, why. It quotes no row.
    cached : int
        How many of the rows needed no party.
    tallies : dict
        The rows summed up for `DriftMonitor`.
    """

    frame: pd.DataFrame
    row_notes: list[str]
    party_notes: list[str]
    answered: list[str]
    failures: dict[str, str]
    cached: int
    tallies: Tallies

    def logged(self) -> pd.DataFrame:
        """Log the warnings, and return the predictions."""
        for party, why in self.failures.items():
            logger.warning("Going on without the party '%s': %s", party, why)
        for note in [*self.party_notes, *self.row_notes]:
            logger.warning("%s", note)
        return self.frame


@explain_memory()
def predict_on_grid(
    grid: Grid, *, store: str | Path, rows: object, **settings: Any
) -> pd.DataFrame:
    """Ask the parties on `grid` for embeddings, and return one prediction per row.

    A party that is absent, or lacks a row, is named in that row's ``missing``.

    Parameters
    ----------
    store : path
        The label holder's folder, as given to `VerticalStrategy`.
    rows
        A path, DataFrame or array with the ids to score, and the label holder's own features.
    **settings
        The prediction keys in ``docs/settings.md``, such as ``model``, ``dataset``, ``certify``.
    """
    return GridPredictor.load(grid, store, settings, one_call=True).predict(rows)


class GridPredictor:
    """A loaded model, and the parties on a grid that it asks. Threads may share one.

    Parameters
    ----------
    reachable : iterable of str, optional
        The only parties to ask.
    one_call : bool
        Whether this serves a single batch, which warns of a party that holds none of its ids.
    """

    def __init__(
        self,
        grid: Grid,
        store: Path,
        model: ServerModel,
        options: PredictionSettings,
        reachable: Iterable[str] | None = None,
        one_call: bool = False,
    ) -> None:
        self.model, self.options, self._scorer = model, options, Scorer(model)
        manifest, settings, self._one_call = model.manifest, model.settings, one_call
        for name in set(options.without) - set(manifest.weights):
            raise InputError(
                f"'without' names no party {name!r:.80}. {suggest(name, [*manifest.weights])}"
            )
        self.drift = DriftMonitor(HolderStore(store).model(options.model).folder)
        wanted = set(reachable or manifest.weights) - set(options.without)
        self.parties = [party for party in manifest.parties if party in wanted]
        plan = LookupPlan(
            store=store,
            model=manifest.model,
            manifest=manifest.digest,
            widths=dict(zip(manifest.parties, manifest.widths, strict=True)),
            weights=manifest.weights,
            dataset=settings.dataset,
            matching=settings.matching,
            precision=settings.precision,
            cache_seconds=options.cache_seconds,
        )
        # Each call decides for itself whom it can do without, so nobody is given up for good.
        connection = settings.model_copy(update={"continue_without": False})
        self._lookups = Lookups(plan)
        federation = Federation(grid, self.parties, connection, options.timeout)
        self._dispatcher = Dispatcher(federation, self._lookups.converse)

    @classmethod
    def load(
        cls, grid: Grid, store: str | Path, settings: Mapping[str, Any], one_call: bool = False
    ) -> Self:
        """Return a predictor for the model in the label holder's `store` that `settings` name."""
        options = PredictionSettings.parse(settings, "the prediction settings")
        store = Path(store).expanduser()
        return cls(grid, store, load_model(store, options), options, one_call=one_call)

    def read(self, rows: object) -> Table:
        """Return the rows to score. A list has ids, or a dict of cells for each row."""
        settings = self.model.settings
        if rows is None:
            raise InputError("There are no rows to score. Give a table, or a list of ids.")
        return read_table(as_source(rows, settings.id_columns), settings, name="the rows to score")

    def predict(self, rows: object, **choices: Any) -> pd.DataFrame:
        """Return one prediction per row, and log any warnings."""
        table = self.read(rows)
        try:
            return self.score(table, **choices).logged()
        except PartyError as error:
            hint = "To predict without that party, list it under 'without'."
            raise PartyError(f"{error} {hint}", error.party, error.code) from None

    def score(self, table: Table, *, needs_own_features: bool = False, **choices: Any) -> Scores:
        """Score rows that have been read. `choices` replace settings such as ``certify``.

        Ids alone are scored without the label holder's own features, unless `needs_own_features`.
        """
        options = self._chosen(choices)
        self._lookups.drop_erased()
        # Sorted, so that the order of the label holder's file tells the parties nothing.
        order = np.argsort(table.ids, kind="stable")
        table = table.take(order)
        # Before any party is asked, so that a mistake in these rows costs no exchange.
        inputs = (
            self._scorer.own_inputs(table) if table.has_features or needs_own_features else None
        )
        rows = {party: self._lookups.none(party, len(table)) for party in self.parties}
        lacking = {p: self._lookups.caches[p].fill(table.ids, rows[p]) for p in self.parties}
        wanted = {party: table.ids[which] for party, which in lacking.items() if which.any()}
        answers, failures = self._ask(wanted, options.deadline)
        for party, answer in answers.items():
            rows[party].put(lacking[party], answer)
        notes = [
            f"The party '{party}' holds none of the ids to score."
            for party in answers
            if self._one_call and not rows[party].held.any()
        ]
        frame = self._scorer.score(table, inputs, rows, options, notes)
        tallies = self.drift.tally(rows, failures, inputs)
        notes += self.drift.warnings(tallies, frame["suspects"])
        cached = len(table) - int(np.any([*lacking.values()], axis=0).sum())
        frame = frame.iloc[np.argsort(order)].reset_index(drop=True) if len(order) > 1 else frame
        return Scores(frame, table.notes, notes, [*answers], failures, cached, tallies)

    def prefetch(self, rows: object) -> None:
        """Cache the parties' answers for these ids, and log any warnings."""
        for party, why in self.fetch_ahead(rows).items():
            logger.warning("Nothing more is prefetched from the party '%s': %s", party, why)

    def fetch_ahead(self, rows: object) -> dict[str, str]:
        """Cache the answers for these ids, with no deadline. Return why, for each absent party."""
        ids = np.sort(self.read(rows).ids)
        if not self.options.cache_seconds:
            raise InputError(
                "Nothing is cached, so nothing can be prefetched. Set 'cache_seconds'."
            )
        if len(ids) > MAX_CACHED_IDS:
            raise InputError(f"The cache holds {MAX_CACHED_IDS:,} ids. Prefetch no more than that.")
        self._lookups.drop_erased()
        absent: dict[str, str] = {}
        for part in np.array_split(ids, max(1, len(ids) // _PREFETCH_IDS)):
            absent |= self._ask({p: part for p in self.parties if p not in absent}, None)[1]
        return absent

    def prepare(self) -> dict[str, str]:
        """Find the parties and get their tables. Return why, for each that gave no answer."""
        return self._ask(dict.fromkeys(self.parties, np.array([], dtype=object)), None)[1]

    def _chosen(self, choices: Mapping[str, Any]) -> PredictionSettings:
        if not choices:
            return self.options
        for key in choices.keys() - _PER_CALL:
            raise InputError(f"'{key:.80}' cannot differ between calls. Give it to the Predictor.")
        parsed = PredictionSettings.parse(choices, "predict()")
        options = self.options.model_copy(update={key: getattr(parsed, key) for key in choices})
        _check_columns(self.model, options)
        return options

    def _ask(
        self, wanted: Mapping[str, Ids], deadline: float | None
    ) -> tuple[dict[str, PartyRows], dict[str, str]]:
        """Return the parties' answers, and for each of the others why it gave none.

        Under a deadline, no party can make the call fail. Without one, a refusal does.
        """
        answers: dict[str, PartyRows] = {}
        failures: dict[str, str] = {}
        with contextlib.closing(self._dispatcher.ask(wanted, deadline)) as outcomes:
            for party, outcome in outcomes:
                if isinstance(outcome, PartyRows):
                    answers[party] = outcome
                    continue
                is_absent = isinstance(outcome, AbsentError)
                failures[party] = outcome.why if isinstance(outcome, AbsentError) else str(outcome)
                others_remain = len(failures) < len(self.parties)
                if not deadline and not (
                    is_absent and others_remain and self.options.continue_without
                ):
                    raise outcome
        for party in wanted.keys() - answers.keys() - failures.keys():
            failures[party] = f"it did not answer within the deadline of {deadline:g} s."
        return answers, failures


def load_model(store: Path, options: PredictionSettings) -> ServerModel:
    """Return the stored model with the settings that a prediction may change."""
    changed = (options.model_fields_set | CONNECTION) & StrategySettings.model_fields.keys()
    overrides = {name: getattr(options, name) for name in changed}
    model = ServerModel.load(HolderStore(store).model(options.model).folder, overrides)
    _check_columns(model, options)
    return model


def _check_columns(model: ServerModel, options: PredictionSettings) -> None:
    """Refuse to add columns that this model cannot give."""
    if options.certify and model.tolerated_liars is None:
        raise InputError(
            "Certificates need a scorecard, or a classification model trained with the defence "
            "'rvfr' or a Consensus hook. Predict "
            "without certify, or train again."
        )
