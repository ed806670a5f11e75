"""Vertical federated learning as a Flower strategy."""

import math
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from flwr_vfl import storage
from flwr_vfl.data.labels.reading import read_labels
from flwr_vfl.errors import InputError, PartyError, explain_memory
from flwr_vfl.hooks.pipeline import Pipeline
from flwr_vfl.log import logger
from flwr_vfl.protocol.messages import Embeddings, Finish, Step
from flwr_vfl.strategies.finalizing import close_training
from flwr_vfl.strategies.hook_lists import build_hooks
from flwr_vfl.strategies.model import is_finished, model_folder, tensor_like
from flwr_vfl.strategies.rows import JobRows
from flwr_vfl.strategies.session import Session
from flwr_vfl.strategies.settings import (
    DEFAULT_ROUNDS,
    OWN_FEATURES,
    StrategySettings,
    checked_parties,
)
from flwr_vfl.strategies.setup import open_training
from flwr_vfl.strategies.teams import Classroom
from flwr_vfl.strategies.validator import EmbeddingValidator
from flwr_vfl.transport.federation import Federation
from flwr_vfl.transport.requests import read_embeddings


class VerticalStrategy(Strategy):
    """Train one model on columns that different parties hold, by embeddings and gradients.

    A round is one epoch. `configure_train` and `aggregate_train` make one exchange of it, which
    under the default schedule is the whole round. `configure_evaluate` and `aggregate_evaluate`
    run once, after the last round: they freeze the parties, fit the final head and score it.

    Parameters
    ----------
    labels
        A path, DataFrame or array with the ids, the target and any features of the label holder.
    parties : sequence of str
        The names to wait for.
    store : path
        The label holder's folder. It gets the model, and an unfinished training in it resumes.
    **settings
        ``target``, and any other label holder's key in ``docs/settings.md``.

    Attributes
    ----------
    metrics : dict
        After `start`, what the model's ``metrics.json`` holds.
    after_saving : callable
        Writes whatever else a finished training needs. Until it returns, a rerun resumes.
    """

    _session: Session
    _federation: Federation

    def __init__(
        self, *, labels: object, parties: Sequence[str], store: str | Path, **settings: Any
    ) -> None:
        self.settings = StrategySettings.parse(settings, type(self).__name__)
        self.parties = checked_parties(parties, self.settings)
        self.metrics: dict[str, Any] = {}
        self._labels, self._store = labels, Path(store).expanduser()
        self._folder = model_folder(self._store, self.settings.model)
        self._own_reply: dict[str, Embeddings] = {}
        self.after_saving: Callable[[], None] = lambda: None

    def summary(self) -> None:
        """Log what is about to be trained."""
        how = f"defence {self.settings.defense}, {self.settings.schedule} schedule"
        logger.info("Training with %s (%s)", ", ".join(self.parties), how)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return the gradients for every party that has yet to complete this round."""
        return self._address(self._session.step_requests(server_round))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Train the heads on the new embeddings. Return the head when the round is complete."""
        session = self._session
        teams = session.due(server_round)
        session.receive(teams, self._read(replies))
        if session.due(server_round):
            return None, None
        risks = [t.progress.risk for t in session.teams if math.isfinite(t.progress.risk)]
        metrics = MetricRecord({"validation-loss": sum(risks) / len(risks)} if risks else {})
        return self._arrays(), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return the requests that restore each party's best state and freeze it."""
        return self._address(self._session.finish_requests())

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Fit the hooks and the final head, save the model, and return its test scores."""
        session = self._session
        logger.info("Fitting the final model")
        model, metrics = close_training(session, self._read(replies), self._federation.absent)
        self.metrics = metrics | self._totals()
        storage.save_json(self._folder / "metrics.json", "metrics", self.metrics)
        model.save(self._folder)
        self.after_saving()
        session.checkpoint.unlink()
        session.head = model.head
        return MetricRecord(metrics["test"])

    @explain_memory()
    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int = DEFAULT_ROUNDS,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Run the whole training, or the rest of one that was interrupted.

        Parameters
        ----------
        initial_arrays : ArrayRecord, optional
            The head's weights to start from. Empty means a fresh head.
        num_rounds : int
            The most epochs.
        timeout : float
            Seconds to wait for a reply before asking again.
        train_config, evaluate_config : ConfigRecord, optional
            Passed to the ``configure_*`` methods. Parties take no settings from the server.
        evaluate_fn : callable, optional
            Called with the head's weights before the first round and after each. Under quarantine
            the final head changes only in the last round.
        """
        self.summary()
        result, name = Result(), self.settings.model
        busy = f"Another training is writing {self._folder}. Wait for it, or set another 'model'."
        lock = ExitStack()
        lock.enter_context(storage.locked(self._store / "models" / f".{name}.lock", busy))
        try:
            self._open(grid, initial_arrays or ArrayRecord(), num_rounds, timeout)
            session, deliver = self._session, self._federation.deliver
            current, result.arrays = max(t.progress.epoch for t in session.teams), self._arrays()
            if initial_arrays and not current:
                # The opening exchange has already moved the head, and round 0 is about these.
                result.arrays = initial_arrays
            while True:
                if finished := not session.due(num_rounds):
                    config = evaluate_config or ConfigRecord()
                    replies = deliver(self.configure_evaluate(current, result.arrays, config, grid))
                    if (scores := self.aggregate_evaluate(current, replies)) is not None:
                        result.evaluate_metrics_clientapp[current] = scores
                    result.arrays = self._arrays()
                if evaluate_fn and (scores := evaluate_fn(current, result.arrays)) is not None:
                    result.evaluate_metrics_serverapp[current] = scores
                if finished:
                    return result
                current += 1
                self._train_round(current, result, train_config or ConfigRecord(), grid)
        except PartyError as error:
            if not self._session.checkpoint.exists():
                raise
            hint = "The training is checkpointed: run it again to resume."
            raise PartyError(f"{error} {hint}", error.party, error.code) from None
        finally:
            lock.close()

    def _train_round(self, number: int, result: Result, config: ConfigRecord, grid: Grid) -> None:
        session, loss = self._session, math.nan
        while session.due(number):
            messages = self.configure_train(number, result.arrays, config, grid)
            arrays, metrics = self.aggregate_train(number, self._federation.deliver(messages))
            if arrays is not None:
                result.arrays = arrays
            if metrics:
                result.train_metrics_clientapp[number] = metrics
                loss = float(str(metrics.get("validation-loss", loss)))
        self._save()
        logger.info(
            "Round %d of at most %d: validation loss %.4f", number, session.room.rounds, loss
        )

    def _open(self, grid: Grid, initial: ArrayRecord, rounds: int, timeout: float) -> None:
        settings, self._began = self.settings, time.monotonic()
        if rounds < 1:
            raise InputError("The number of rounds must be at least 1.")
        if is_finished(self._folder):
            raise InputError(
                f"{self._folder} already holds a model. Choose another name with 'model'."
            )
        labels = read_labels(self._labels, settings)
        secret = storage.keep_secret(self._store, secrets.token_bytes(32))
        rows, pipeline = JobRows(labels, settings, secret), Pipeline(build_hooks(settings))
        screen, trusted = (
            EmbeddingValidator({}, tensor_like(settings)),
            (*settings.trusted, OWN_FEATURES),
        )
        room = Classroom(rows, settings, pipeline, screen, secret, rounds, trusted)
        session = self._session = Session(room, self._folder, self.parties)
        federation = self._federation = Federation(grid, self.parties, settings, timeout)
        if resumed := session.checkpoint.exists():
            session.resume()
            logger.info("Resuming from the checkpoint")
            federation.absent = dict(session.facts["absent"])
            federation.exchanges, federation.bytes = (
                session.facts[k] for k in ("exchanges", "bytes")
            )
            self._began -= session.facts["seconds"]
        federation.gather()
        if not resumed:
            open_training(session, federation, initial.to_torch_state_dict())
        self._note_absences()
        self._save()

    def _address(self, requests: Mapping[str, Step | Finish]) -> list[Message]:
        own, request = self._session.own, requests.get(OWN_FEATURES)
        self._own_reply = {OWN_FEATURES: own.answer(request)} if own and request else {}
        remote = {party: r for party, r in requests.items() if party != OWN_FEATURES}
        return self._federation.address(remote, self.settings.wire)

    def _read(self, replies: Iterable[Message]) -> dict[str, Embeddings]:
        self._note_absences()
        return read_embeddings(self._federation.by_party(replies)) | self._own_reply

    def _note_absences(self) -> None:
        for party in self._federation.absent:
            for team in self._session.teams:
                team.lose(party)

    def _arrays(self) -> ArrayRecord:
        return ArrayRecord(torch_state_dict=self._session.head.state_dict())

    def _totals(self) -> dict[str, Any]:
        federation, seconds = self._federation, round(time.monotonic() - self._began, 2)
        return {"exchanges": federation.exchanges, "bytes": federation.bytes, "seconds": seconds}

    def _save(self) -> None:
        self._session.facts |= self._totals() | {"absent": self._federation.absent}
        self._session.save()
