"""Vertical federated learning as a Flower strategy."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from flwr_vfl.errors import InputError, PartyError, explain_memory
from flwr_vfl.log import logger
from flwr_vfl.model_settings import DEFAULT_ROUNDS, Defense, StrategySettings, checked_parties
from flwr_vfl.schedules import SCHEDULES
from flwr_vfl.store.layout import HolderModelFiles, HolderStore
from flwr_vfl.strategies.run import TrainingRun

_TIMEOUT_SECONDS = 3600


class VerticalStrategy(Strategy):
    """Train one model on columns that different parties hold, by embeddings and gradients.

    The default schedule has one round, and the others one for each epoch. `configure_train` and
    `aggregate_train` make one exchange of a round. `configure_evaluate` and `aggregate_evaluate`
    act once, after the last round: they freeze the parties, fit the final head and score it.

    A parameter that is None has its default from ``docs/settings.md``.

    Parameters
    ----------
    labels
        A path, DataFrame or array with the ids, the target and any features of the label holder.
    parties : sequence of str
        The names to wait for.
    store : path
        The label holder's folder. It gets the model, and an unfinished training in it resumes.
    target : str or sequence of str
        The column to predict, or several for a regression.
    rounds : int, optional
        The most epochs of the epoch and batch schedules. Flower's own loop and a wrapper's do not
        tell a strategy which round is the last, so there those need it, and must run that many.
    model : str, optional
        The model's name in `store`.
    defense : str, optional
        A named list of hooks: ``"rvfr"`` by default, or ``"none"``.
    hooks : sequence, optional
        `Hook` instances, classes or names. They run before the defence's.
    liars : int, optional
        How many parties may lie or be absent at once.
    trusted : sequence of str, optional
        The parties that never lie.
    head : optional
        A module, a factory or a name for the final head.
    schedule : str, optional
        How much training one exchange carries.
    label_epsilon : float, optional
        The differential privacy of the labels against the parties.
    **settings
        Any other label holder's key.

    Attributes
    ----------
    metrics : dict
        After the training, what the model's ``metrics.json`` holds.
    after_saving : callable
        Writes whatever else a finished training needs. Until it returns, a rerun resumes.
    """

    def __init__(
        self,
        *,
        labels: object,
        parties: Sequence[str],
        store: str | Path,
        target: str | Sequence[str] | None = None,
        rounds: int | None = None,
        model: str | None = None,
        defense: Defense | None = None,
        hooks: Sequence[object] | None = None,
        liars: int | None = None,
        trusted: Sequence[str] | None = None,
        head: object = None,
        schedule: str | None = None,
        label_epsilon: float | None = None,
        **settings: Any,
    ) -> None:
        named = {
            "target": target,
            "model": model,
            "defense": defense,
            "hooks": hooks,
            "liars": liars,
            "trusted": trusted,
            "head": head,
            "schedule": schedule,
            "label_epsilon": label_epsilon,
        }
        given = {key: value for key, value in named.items() if value is not None} | settings
        self.settings = StrategySettings.parse(given, type(self).__name__)
        self.parties = checked_parties(parties, self.settings)
        self.rounds = rounds
        self.metrics: dict[str, Any] = {}
        self.after_saving: Callable[[], None] = lambda: None
        self._labels, self._store = labels, Path(store).expanduser()
        self._run: TrainingRun | None = None
        self._is_other_loop = False

    def summary(self) -> None:
        """Log what is about to be trained."""
        how = f"defence {self.settings.defense}, {self.settings.schedule} schedule"
        logger.info("Training with %s (%s)", ", ".join(self.parties), how)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return the gradients for every party that has yet to complete this round.

        Under another loop than `start`, the first call also finds the parties and matches the ids.
        """
        with self._closing_on_error():
            if self._run is None and (server_round <= 1 or not self.metrics):
                self._open_for_another_loop(grid, arrays)
            return self._run.step_messages(server_round) if self._run else []

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Train the heads on the new embeddings. Return the head when the round is complete."""
        with self._closing_on_error():
            run = self._run
            if run is None or not run.state.due(server_round):
                return None, None
            while not run.learn(server_round, replies):
                if not self._is_other_loop:
                    return None, None
                # That loop makes one exchange a round, so the others are made here.
                replies = run.deliver(run.step_messages(server_round))
            loss = run.complete_round(server_round)
            return run.arrays, MetricRecord({} if loss is None else {"validation-loss": loss})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """After the last round, return the requests that freeze each party at its best state."""
        with self._closing_on_error():
            return self._run.finish_messages() if self._run and self._run.is_trained else []

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """After the last round, fit and save the final model, and return its test scores."""
        with self._closing_on_error():
            if self._run is None or not self._run.is_trained:
                return None
            self.metrics = self._run.save_model(replies)
            self.after_saving()
            self._files.checkpoint.unlink()
        self._close()
        return MetricRecord(self.metrics["test"])

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int | None = None,
        timeout: float = _TIMEOUT_SECONDS,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Run the whole training, or the rest of one that was interrupted.

        Parameters
        ----------
        initial_arrays : ArrayRecord, optional
            The head's weights to start from. Empty means a fresh head.
        num_rounds : int, optional
            The most epochs, in place of `rounds`.
        timeout : float
            Seconds to wait for a reply before asking again.
        train_config, evaluate_config : ConfigRecord, optional
            Passed to the ``configure_*`` methods. Parties take no settings from the server.
        evaluate_fn : callable, optional
            Called with the head's weights before the first round and after each. Under quarantine
            the final head changes only in the last round.
        """
        self.summary()
        rounds = next(n for n in (num_rounds, self.rounds, DEFAULT_ROUNDS) if n is not None)
        with self._closing_on_error():
            run = self._open(grid, initial_arrays or ArrayRecord(), rounds, timeout)
            result, current = Result(), run.completed_rounds
            # The first exchange has already moved the head, and round 0 is about the initial one.
            result.arrays = initial_arrays if initial_arrays and not current else run.arrays
            while True:
                if finished := run.is_trained:
                    config = evaluate_config or ConfigRecord()
                    messages = self.configure_evaluate(current, result.arrays, config, grid)
                    scores = self.aggregate_evaluate(current, run.deliver(messages))
                    if scores is not None:
                        result.evaluate_metrics_clientapp[current] = scores
                    result.arrays = run.arrays
                if evaluate_fn and (scores := evaluate_fn(current, result.arrays)) is not None:
                    result.evaluate_metrics_serverapp[current] = scores
                if finished:
                    self._close()
                    return result
                current += 1
                while run.state.due(current):
                    config = train_config or ConfigRecord()
                    messages = self.configure_train(current, result.arrays, config, grid)
                    arrays, metrics = self.aggregate_train(current, run.deliver(messages))
                    result.arrays = result.arrays if arrays is None else arrays
                    if metrics:
                        result.train_metrics_clientapp[current] = metrics

    @property
    def exchanges(self) -> int:
        """How many exchanges the training has taken so far."""
        return self._run.federation.exchanges if self._run else self.metrics.get("exchanges", 0)

    @property
    def _files(self) -> HolderModelFiles:
        return HolderStore(self._store).model(self.settings.model)

    def _open(self, grid: Grid, initial: ArrayRecord, rounds: int, timeout: float) -> TrainingRun:
        if not isinstance(rounds, int) or rounds < 1:
            raise InputError("The number of rounds must be at least 1.")
        self._close()
        self._run = TrainingRun(
            self._labels, self.settings, self.parties, self._store, grid, initial, rounds, timeout
        )
        return self._run

    def _open_for_another_loop(self, grid: Grid, initial: ArrayRecord) -> None:
        if (rounds := SCHEDULES[self.settings.schedule].rounds or self.rounds) is None:
            raise InputError(
                "This loop does not tell the strategy which round is the last. Pass rounds=N to "
                "VerticalStrategy, with the N that the loop runs."
            )
        self._open(grid, initial, self.rounds or rounds, _TIMEOUT_SECONDS)
        self._is_other_loop = True

    def _close(self) -> None:
        if self._run is not None:
            self._run.close()
        self._run, self._is_other_loop = None, False

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """Free the model's lock on any error, and say if the training can be resumed."""
        try:
            with explain_memory():
                yield
        except BaseException as error:
            self._close()
            hint = " The training is checkpointed: run it again to resume."
            if isinstance(error, PartyError) and self._files.checkpoint.exists():
                error.args = (str(error).removesuffix(hint) + hint,)
            raise
