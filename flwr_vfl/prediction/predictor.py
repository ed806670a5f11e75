"""Score new rows with a stored model, over any Flower grid."""

import contextlib
import math
import threading
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import wait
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
from flwr_vfl.model_settings import OWN_FEATURES, StrategySettings
from flwr_vfl.prediction.drift import DriftMonitor, Tallies
from flwr_vfl.prediction.failures import (
    FailureRule,
    Flags,
    NeededError,
    emptied,
    joined_names,
    named_flags,
)
from flwr_vfl.prediction.model import Manifest, ServerModel
from flwr_vfl.prediction.scoring import Scorer
from flwr_vfl.prediction.settings import PredictionSettings
from flwr_vfl.prediction.stand_ins import StandIns
from flwr_vfl.settings import suggest
from flwr_vfl.store.layout import HolderStore
from flwr_vfl.store.promotions import ID_DIGITS, ModelWatch, model_in_use
from flwr_vfl.transport.dispatch import Dispatcher
from flwr_vfl.transport.federation import AbsentError, Federation
from flwr_vfl.transport.liveness import cause_of, missed
from flwr_vfl.transport.lookups import LookupPlan, Lookups
from flwr_vfl.transport.rows import MAX_CACHED_IDS, Ids, PartyRows
from flwr_vfl.transport.settings import CONNECTION

ACCEPTING = "To accept answers without a party, list it under 'optional' or 'without'."

# Other calls wait while a part of a prefetch is decrypted.
_PREFETCH_IDS = 2000
_PER_CALL = {"certify", "explain", "deadline"}


@dataclass
class Scores:
    """One call's predictions, and what else its caller may want to know.

    Attributes
    ----------
    notes : list of str
        Warnings about the rows and the answers. They may quote rows.
    failures : dict
        For each party that gave no answer, why. It quotes no row.
    cached : int
        How many of the rows needed no party.
    tallies : dict
        The rows summed up for `DriftMonitor`.
    """

    frame: pd.DataFrame
    notes: list[str]
    failures: dict[str, str]
    cached: int
    tallies: Tallies

    def logged(self) -> pd.DataFrame:
        """Log the warnings, and return the predictions."""
        for party, why in self.failures.items():
            logger.warning("Going on without the party '%s': %s", party, why)
        for note in self.notes:
            logger.warning("%s", note)
        return self.frame


@explain_memory()
def predict_on_grid(
    grid: Grid, *, store: str | Path, rows: object, **settings: Any
) -> pd.DataFrame:
    """Ask the parties on `grid` for embeddings, and return one prediction per row.

    A party that gave nothing for a row is named in that row's ``missing``, and if that is because
    it failed, in ``failed`` too. If the others cannot stand in for it, this raises.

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
    known : iterable of str
        Other models' parties, which the settings may name too.

    Attributes
    ----------
    home : Path
        The store whose promotions say which model to use.
    """

    def __init__(
        self,
        grid: Grid,
        store: Path,
        model: ServerModel,
        options: PredictionSettings,
        reachable: Iterable[str] | None = None,
        one_call: bool = False,
        known: Iterable[str] = (),
    ) -> None:
        self.model, self.options, self._scorer = model, options, Scorer(model)
        manifest, settings, self._one_call = model.manifest, model.settings, one_call
        self.home, self.files = store, HolderStore(store).model(options.model)
        _check_names(options, {*manifest.weights, *known})
        self.drift = DriftMonitor(self.files.folder)
        self._watch = ModelWatch(self.files, manifest.model)
        self._rule = FailureRule(StandIns(model, self.files.folder), options)
        # The rule runs the model too, whose hooks need not be thread-safe.
        self._running = threading.Lock()
        wanted = set(reachable or manifest.weights) - set(options.without)
        self.parties = [party for party in manifest.weights if party in wanted]
        self._left_out = manifest.weights.keys() - wanted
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
        """Return a predictor for the model that `settings` name, or else the one in use."""
        store = Path(store).expanduser()
        named = {} if "model" in settings else {"model": model_in_use(store)}
        options = PredictionSettings.parse({**settings, **named}, "the prediction settings")
        model, known = load_model(store, options), parties_in(store)
        return cls(grid, store, model, options, one_call=one_call, known=known)

    @property
    def title(self) -> str:
        """What messages call the model."""
        return f"the model '{self.options.model}' ({self.model.manifest.model[:ID_DIGITS]})"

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
            raise PartyError(f"{error} {ACCEPTING}", error.party, error.code) from None

    def score(self, table: Table, *, needs_own_features: bool = False, **choices: Any) -> Scores:
        """Score rows that have been read. `choices` replace settings such as ``certify``.

        Ids alone are scored without the label holder's own features, unless `needs_own_features`.
        """
        options = self._chosen(choices)
        self._watch.check()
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
        absent = self._left_out | ({OWN_FEATURES} if inputs is None else set())
        down = self._known_down(wanted, options.deadline)
        self._check(down, absent)
        answers, failures = self._ask(
            {p: wanted[p] for p in wanted if p not in down}, options.deadline
        )
        self._check(failures := failures | down, absent)
        for party, answer in answers.items():
            rows[party].put(lacking[party], answer)
        notes = [
            f"The party '{party}' holds none of the ids to score."
            for party in answers
            if self._one_call and not rows[party].held.any()
        ]
        with self._running:
            frame = self._scorer.score(table, inputs, rows, options, notes)
            frame = self._without_guesses(frame, failures, lacking, notes)
        tallies = self.drift.tally(rows, failures, inputs)
        notes += self.drift.warnings(tallies, frame["suspects"])
        cached = len(table) - int(np.any([*lacking.values()], axis=0).sum())
        frame = frame.iloc[np.argsort(order)].reset_index(drop=True) if len(order) > 1 else frame
        return Scores(frame, [*notes, *table.notes], failures, cached, tallies)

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
        self._watch.check()
        self._lookups.drop_erased()
        absent: dict[str, str] = {}
        for part in np.array_split(ids, max(1, len(ids) // _PREFETCH_IDS)):
            absent |= self._ask({p: part for p in self.parties if p not in absent}, None)[1]
        return absent

    def prepare(self) -> dict[str, str]:
        """Find the parties and get their tables. Return why, for each that gave no answer."""
        return self._ask(dict.fromkeys(self.parties, np.array([], dtype=object)), None)[1]

    def probe(self, *, only_failed: bool = False, seconds: float = 0) -> None:
        """Ask the parties that were not just heard from about no id, and wait up to `seconds`."""
        liveness = self._dispatcher.liveness
        due = [party for party, one in liveness.items() if one.is_due(only_failed)]
        asked = [self._dispatcher.probe(party) for party in due]
        wait([answer for answer in asked if answer], seconds)

    @property
    def is_starting(self) -> bool:
        """Whether some party's first answer is still awaited, and not yet overdue."""
        deadline = self.options.deadline or math.inf
        records = self._dispatcher.liveness.values()
        return any(one.ended_at == -math.inf and not one.silence(deadline) for one in records)

    def failing(self) -> dict[str, str]:
        """Return why, for each party whose answer is overdue or whose last exchange failed."""
        deadline, liveness = self.options.deadline or math.inf, self._dispatcher.liveness
        causes = {party: one.silence(deadline) or one.failure for party, one in liveness.items()}
        return {party: cause for party, cause in causes.items() if cause}

    def check_ready(self) -> None:
        """Raise what a call would raise now, as far as is known. It asks no party."""
        self._watch.check()
        self._check(failing := self.failing(), self._left_out)
        if failing.keys() | self._left_out >= set(self.model.manifest.parties):
            raise NeededError(failing, "No other side has the rows.")

    def _check(self, failures: Mapping[str, str], absent: set[str]) -> None:
        if failures:
            with self._running:
                self._rule.check(failures, absent & {*self.model.manifest.parties})

    def _known_down(self, parties: Iterable[str], deadline: float | None) -> dict[str, str]:
        """Return why, for each party that has been silent for `deadline` already."""
        down = {}
        for party in parties if deadline else ():
            liveness = self._dispatcher.liveness[party]
            is_stale = time.monotonic() - liveness.ended_at > (deadline or 0)
            if is_stale and not self._dispatcher.is_asking(party):
                liveness.waiting_since = math.inf
            if cause := liveness.silence(deadline or 0):
                down[party] = cause
                self._dispatcher.probe(party)
        return down

    def _without_guesses(
        self,
        frame: pd.DataFrame,
        failures: Mapping[str, str],
        asked: Mapping[str, Flags],
        notes: list[str],
    ) -> pd.DataFrame:
        """Add the column ``failed``, and empty the rows of which too little is known."""
        parties, nobody = self.model.manifest.parties, np.zeros(len(frame), bool)
        failed = np.stack([asked[p] if p in failures else nobody for p in parties], axis=1)
        held = ~named_flags(parties, frame["missing"])
        refused = self._rule.unanswerable(parties, held, failed)
        if failures and refused.all():
            raise NeededError(failures, "Those that could stand in lack the rows.")
        if refused.any():
            notes.append(
                f"{refused.sum():,} row(s) have no prediction: a party failed, and those that "
                "could stand in for it lack them."
            )
        if (unknown := ~held.any(1) & ~refused).any():
            notes.append(
                f"{unknown.sum():,} row(s) have no prediction: no party gave anything for them. "
                "Ids are compared as in training, so leading zeros and case can matter."
            )
        return emptied(frame, refused | unknown).assign(failed=joined_names(parties, failed))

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

        Without a deadline, a refusal is raised at once, unless its party is optional.
        """
        answers: dict[str, PartyRows] = {}
        failures: dict[str, str] = {}
        with contextlib.closing(self._dispatcher.ask(wanted, deadline)) as outcomes:
            for party, outcome in outcomes:
                if isinstance(outcome, PartyRows):
                    answers[party] = outcome
                    continue
                failures[party] = cause_of(outcome)
                may_go_on = isinstance(outcome, AbsentError) and self.options.continue_without
                if not (deadline or may_go_on or party in self.options.optional):
                    raise outcome
        for party in wanted.keys() - answers.keys() - failures.keys():
            failures[party] = missed(deadline or 0)
        return answers, failures


def parties_in(store: Path) -> set[str]:
    """Return the parties of all models in the label holder's `store`."""
    parties: set[str] = set()
    for folder in HolderStore(store).model_folders():
        with contextlib.suppress(InputError):
            parties.update(Manifest.load(folder).weights)
    return parties


def _check_names(options: PredictionSettings, parties: set[str]) -> None:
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
    _check_columns(model, options)
    return model


def _check_columns(model: ServerModel, options: PredictionSettings) -> None:
    """Refuse to add columns that this model cannot give."""
    if options.certify and model.tolerated_liars is None:
        raise InputError(
            "Certificates need parties with levels and at most 10,000 combinations of messages a "
            "row, or a scorecard, or a classification model trained with the defence 'rvfr'. "
            "Predict without certify, or train again."
        )
