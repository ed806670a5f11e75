"""Score new rows with a stored model, over any Flower grid."""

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
from flwr_vfl.model_settings import OWN_FEATURES
from flwr_vfl.prediction.asking import Asker
from flwr_vfl.prediction.drift import DriftMonitor, Tallies
from flwr_vfl.prediction.failures import (
    FailureRule,
)
from flwr_vfl.prediction.loading import (
    check_columns,
    check_names,
    load_model,
    lookup_plan,
    parties_in,
)
from flwr_vfl.prediction.model import ServerModel
from flwr_vfl.prediction.scoring import Scorer
from flwr_vfl.prediction.settings import PredictionSettings
from flwr_vfl.prediction.stand_ins import StandIns
from flwr_vfl.store.layout import HolderStore
from flwr_vfl.store.promotions import ID_DIGITS, ModelWatch, model_in_use
from flwr_vfl.transport.dispatch import Dispatcher
from flwr_vfl.transport.federation import Federation
from flwr_vfl.transport.lookups import Lookups
from flwr_vfl.transport.rows import MAX_CACHED_IDS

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
        check_names(options, {*manifest.weights, *known})
        self.drift = DriftMonitor(self.files.folder)
        self._watch = ModelWatch(self.files, manifest.model)
        self._rule = FailureRule(manifest.parties, StandIns(model, self.files.folder), options)
        wanted = set(reachable or manifest.weights) - set(options.without)
        self.parties = [party for party in manifest.weights if party in wanted]
        self._left_out = manifest.weights.keys() - wanted
        # Each call decides for itself whom it can do without, so nobody is given up for good.
        connection = settings.model_copy(update={"continue_without": False})
        self._lookups = Lookups(lookup_plan(store, manifest, settings, options.cache_seconds))
        federation = Federation(grid, self.parties, connection, options.timeout)
        self.asker = Asker(Dispatcher(federation, self._lookups.converse), options)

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
        down = self.asker.known_down(wanted, options.deadline) if options.deadline else {}
        self._rule.check(down, absent)
        wanted = {party: ids for party, ids in wanted.items() if party not in down}
        answers, failures = self.asker.ask(wanted, options.deadline)
        self._rule.check(failures := failures | down, absent)
        for party, answer in answers.items():
            rows[party].put(lacking[party], answer)
        notes = [
            f"The party '{party}' holds none of the ids to score."
            for party in answers
            if self._one_call and not rows[party].held.any()
        ]
        with self._rule.running:
            frame = self._scorer.score(table, inputs, rows, options, notes)
        frame = self._rule.without_guesses(frame, failures, lacking, notes)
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
            absent |= self.asker.ask({p: part for p in self.parties if p not in absent}, None)[1]
        return absent

    def prepare(self) -> None:
        """Find the parties and get their tables."""
        self.asker.prepare()

    def check_ready(self) -> None:
        """Raise what a call would raise now, as far as is known. It asks no party."""
        self._watch.check()
        self._rule.check(self.asker.failing(), self._left_out)

    def _chosen(self, choices: Mapping[str, Any]) -> PredictionSettings:
        if not choices:
            return self.options
        for key in choices.keys() - _PER_CALL:
            raise InputError(f"'{key:.80}' cannot differ between calls. Give it to the Predictor.")
        parsed = PredictionSettings.parse(choices, "predict()")
        options = self.options.model_copy(update={key: getattr(parsed, key) for key in choices})
        check_columns(self.model, options)
        return options
