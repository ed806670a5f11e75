"""One attempt at a training: its state, its connection to the parties, and the model's lock."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, Message
from flwr.serverapp import Grid

from flwr_vfl.errors import InputError
from flwr_vfl.log import logger
from flwr_vfl.model_settings import OWN_FEATURES, StrategySettings
from flwr_vfl.protocol.messages import Embeddings, Finish, Step
from flwr_vfl.protocol.wire import size_of
from flwr_vfl.store import storage
from flwr_vfl.store.layout import HolderStore
from flwr_vfl.store.row_tags import inherit_tags
from flwr_vfl.strategies.base_model import BaseModel
from flwr_vfl.strategies.finalizing import finalize, write_references
from flwr_vfl.strategies.kept import kept_notes, with_kept
from flwr_vfl.strategies.ledger import privacy_metrics, record_training
from flwr_vfl.strategies.plan import TrainingPlan
from flwr_vfl.strategies.setup import begin_training, check_overlap
from flwr_vfl.strategies.state import TrainingState
from flwr_vfl.transport.federation import Federation
from flwr_vfl.transport.requests import read_embeddings


class TrainingRun:
    """Turns the state's requests into messages, and the replies into its next state.

    Constructing one locks the model, finds the parties, and begins or resumes the training.
    """

    def __init__(
        self,
        labels: object,
        settings: StrategySettings,
        parties: Sequence[str],
        store: Path,
        grid: Grid,
        initial: ArrayRecord,
        rounds: int,
        timeout: float,
    ) -> None:
        files, self._began = HolderStore(store).model(settings.model), time.monotonic()
        folder = files.folder
        self._requests: dict[str, Step | Finish] = {}
        self._is_delivered = False
        busy = f"Another training is writing {folder}. Wait for it, or set another 'model'."
        with ExitStack() as lock:
            lock.enter_context(storage.locked(files.lock, busy))
            if files.is_finished:
                raise InputError(
                    f"{folder} already holds a model. Choose another name with 'model'."
                )
            plan = TrainingPlan.create(labels, settings, parties, rounds, store, folder)
            base = self._base = BaseModel.of(plan, store, parties)
            trained = [party for party in parties if not (base and party in base.kept)]
            self.federation = Federation(grid, trained, settings, timeout)
            if files.checkpoint.exists():
                self.state = self._resume(plan)
            else:
                kept = base.fetch(grid, timeout, self.federation) if base else {}
                weights = initial.to_torch_state_dict()
                self.federation.gather()
                self.state = begin_training(plan, self.federation, weights, kept)
                if base:
                    inherit_tags(files.tags, base.files.tags)
            self.state.go_on_without(self.federation.absent)
            # A store without a ledger takes its checkpoints for older trainings, so it comes first.
            # The parties come last: a run that stops before its checkpoint has given them nothing.
            record_training(self.state.plan, [])
            self._save()
            record_training(self.state.plan, [p for p in trained if p in self.state.overlap.held])
            self._lock = lock.pop_all()

    def close(self) -> None:
        """Free the model's lock."""
        self._lock.close()

    @property
    def arrays(self) -> ArrayRecord:
        """The final head's present weights."""
        return ArrayRecord(torch_state_dict=self.state.head.module.state_dict())

    @property
    def completed_rounds(self) -> int:
        """How many rounds no team has still to complete."""
        teams = [team.progress for team in self.state.teams]
        return min((t.epoch for t in teams if not t.done), default=max(t.epoch for t in teams))

    @property
    def is_trained(self) -> bool:
        """Whether every team has stopped."""
        return not self.state.due(self.state.plan.rounds)

    def step_messages(self, number: int) -> list[Message]:
        """Return the gradients for the parties that have yet to complete round `number`."""
        return self._address(self.state.step_requests(number))

    def finish_messages(self) -> list[Message]:
        """Return the messages that freeze the parties."""
        return self._address(self.state.finish_requests())

    def deliver(self, messages: Iterable[Message]) -> list[Message]:
        """Send `messages`, with retries, and return the replies."""
        self._is_delivered = True
        return self.federation.deliver(messages)

    def learn(self, number: int, replies: Iterable[Message]) -> bool:
        """Take in the replies to `step_messages`. Return whether they complete round `number`."""
        self.state.receive(self.state.due(number), self._read(replies))
        if not self.state.due(number):
            return True
        if self.state.plan.schedule.rounds:
            # Noisy sums are on disk before they leave, so that a rerun sends the very same.
            self._save()
        return False

    def complete_round(self, number: int) -> float | None:
        """Write a checkpoint, and return the round's validation loss if there is one."""
        loss, plan = self.state.record_round(number), self.state.plan
        self._save()
        which = "" if plan.schedule.rounds else f" of at most {plan.rounds}"
        figure = "" if loss is None else f": validation loss {loss:.4f}"
        logger.info("Round %d%s%s", number, which, figure)
        return loss

    def save_model(self, replies: Iterable[Message]) -> dict[str, Any]:
        """Fit the final model on the replies to `finish_messages`, save it, and return metrics."""
        logger.info("Fitting the final model")
        state, embeddings = self.state, self._read(replies)
        files = state.plan.files
        try:
            state.log.notes += check_overlap(state.plan, state.overlap)
        except InputError:
            files.checkpoint.unlink()  # No rerun with these labels could finish it.
            raise
        if kept := {party: team.given for party, team in state.kept.items()}:
            state.overlap, embeddings = with_kept(kept, state.overlap, embeddings)
            state.log.notes += kept_notes(kept, state.plan.settings.base)
        model, metrics = finalize(state, embeddings, self._base.levels() if self._base else None)
        model.manifest.kept = {p: kept[p].facts.half for p in model.manifest.weights if p in kept}
        metrics |= {"privacy": privacy_metrics(state.plan, model.bits_per_row)} | self._totals()
        storage.save_json(files.metrics, "metrics", metrics)
        write_references(self.state)
        model.save(files.folder)
        self.state.head = model.head
        return metrics

    def _resume(self, plan: TrainingPlan) -> TrainingState:
        state, federation = TrainingState.resume(plan), self.federation
        logger.info("Resuming from the checkpoint")
        federation.absent = dict(state.log.absent)
        federation.exchanges, federation.bytes = state.log.exchanges, state.log.bytes
        self._began -= state.log.seconds
        federation.gather()
        return state

    def _address(self, requests: Mapping[str, Step | Finish]) -> list[Message]:
        self._requests, self._is_delivered = dict(requests), False
        remote = {party: r for party, r in requests.items() if party != OWN_FEATURES}
        return self.federation.address(remote, self.state.plan.settings.wire)

    def _read(self, replies: Iterable[Message]) -> dict[str, Embeddings]:
        own, request = self.state.own, self._requests.pop(OWN_FEATURES, None)
        by_party = self.federation.by_party(replies)
        embeddings = self._unpack(by_party) if self._is_delivered else self._retry(by_party)
        self.state.go_on_without(self.federation.absent)
        return embeddings | (own.answer(request) if own and request else {})

    def _retry(self, replies: Mapping[str, Message]) -> dict[str, Embeddings]:
        """Ask again for what another loop did not bring. Flower's drops late replies silently."""
        federation, wire = self.federation, self.state.plan.settings.wire
        sent = federation.address(self._requests, wire)
        federation.exchanges += bool(sent)
        federation.bytes += sum(size_of(m.content) for m in (*sent, *replies.values()))
        embeddings = self._unpack(replies)
        lost = {party: r for party, r in self._requests.items() if party not in embeddings}
        late = federation.deliver(federation.address(lost, wire))
        return embeddings | self._unpack(federation.by_party(late))

    def _unpack(self, replies: Mapping[str, Message]) -> dict[str, Embeddings]:
        return read_embeddings(replies, self.state.plan.schedule.reply)

    def _totals(self) -> dict[str, Any]:
        federation, seconds = self.federation, round(time.monotonic() - self._began, 2)
        return {"exchanges": federation.exchanges, "bytes": federation.bytes, "seconds": seconds}

    def _save(self) -> None:
        vars(self.state.log).update(self._totals())
        self.state.save()
