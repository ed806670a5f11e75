"""Put a party's training requests in order, and find the training that each is about.

Requests are ordered by their attempt and then their number, a pair that is stored as ``turn``. An
earlier request than the last is refused, and a repeated one gets the same answer.
"""

import torch
from torch import Tensor

from flwr_vfl.clients.bottom import exposure_warning
from flwr_vfl.clients.drift import write_reference
from flwr_vfl.clients.matches import Matcher
from flwr_vfl.clients.model import PartyModel, Record
from flwr_vfl.clients.settings import Party
from flwr_vfl.clients.store import Store
from flwr_vfl.clients.training import Training
from flwr_vfl.learners.bottom import BottomLearner
from flwr_vfl.protocol.encoding import Encoding
from flwr_vfl.protocol.messages import Embeddings, Finish, ModelRequest, Start, Step
from flwr_vfl.protocol.refusals import Refusal, RefusedError
from flwr_vfl.schedules import SCHEDULES
from flwr_vfl.store import storage
from flwr_vfl.store.layout import PartyModelFiles
from flwr_vfl.store.row_tags import save_tags

Turn = tuple[int, int]

# Among a finished model's tensors, if some of its rows were removed.
FORGOTTEN = "forgotten"


def load_record(store: Store, request: ModelRequest) -> tuple[Record, dict[str, Tensor]]:
    """Return the stored model that `request` is about, or refuse it."""
    files = store.files.model(request.model)
    if not files.weights.exists():
        detail = f"{store.folder} does not hold the model {request.model}."
        raise RefusedError(Refusal.UNKNOWN_MODEL, f"{detail} Use the store that trained it.")
    record, tensors = Record.load(files.folder)
    _check_record(record, request)
    return record, tensors


class RequestSequencer:
    """Answers ``Start``, ``Step`` and ``Finish`` for any of a party's models."""

    def __init__(self, party: Party, store: Store, matcher: Matcher, resident: bool) -> None:
        self._party, self._store, self._matcher, self._resident = party, store, matcher, resident
        self._training: Training | None = None
        self._answered: dict[str, tuple[Turn, Embeddings | None]] = {}

    def answer(self, request: Start | Step | Finish) -> tuple[Embeddings, Encoding]:
        """Return the reply and its encoding."""
        # A resident party is part of a simulation, whose whole folder is locked.
        if self._resident or not self._store.folder.is_dir():
            return self._answer(request)
        with storage.locked(self._store.files.models_lock):
            return self._answer(request)

    def _answer(self, request: Start | Step | Finish) -> tuple[Embeddings, Encoding]:
        files = self._store.files.model(request.model)
        turn, (last, reply) = (request.attempt, request.number), self._last_answer(files)
        if turn < last:
            raise RefusedError(Refusal.LATE)
        training = self._begin(request) if isinstance(request, Start) else self._resume(request)
        record = training.model.record
        self._matcher.dataset(record.dataset).check_unchanged(record.fingerprint)
        if turn > last or reply is None:
            if isinstance(request, Step) and request.schedule != record.schedule:
                raise RefusedError(Refusal.MALFORMED, "The request is for another schedule.")
            if isinstance(request, Step) and record.final is not None:
                raise RefusedError(Refusal.FINISHED)
            if not self._resident or not isinstance(request, Step) or request.completes_round:
                storage.save(files.turn, "turn", {"turn": turn})
            reply = self._take(request, training)
            self._answered[request.model] = turn, reply
        return reply, "lossless" if isinstance(request, Finish) else record.encoding

    def _take(self, request: Start | Step | Finish, training: Training) -> Embeddings:
        if isinstance(request, Start):
            return training.schedule.start(request)
        if isinstance(request, Step):
            return training.schedule.step(request)
        reply = training.finish(request)
        training.model.files.rows.unlink(missing_ok=True)
        self._training = None
        return reply

    def _last_answer(self, files: PartyModelFiles) -> tuple[Turn, Embeddings | None]:
        if files.folder.name in self._answered:
            return self._answered[files.folder.name]
        path = files.turn
        return (tuple(storage.load(path, "turn")[0]["turn"]) if path.exists() else (0, 0)), None

    def _begin(self, request: Start) -> Training:
        from flwr_vfl.clients.reasons import ReasonCodes
        from flwr_vfl.data.features.preprocessing import Preprocessor

        party, store, files = self._party, self._store, self._store.files.model(request.model)
        if files.weights.exists() and load_record(store, request)[0].final is not None:
            raise RefusedError(Refusal.FINISHED)
        if not 0 < request.train_rows <= len(request.handles) - request.validation_rows:
            raise RefusedError(Refusal.MALFORMED, "The request's row counts do not add up.")
        party.check_for_training(SCHEDULES[request.schedule].sends_scores)
        match, rows, table = self._matcher.rows(request)
        preprocessor = Preprocessor.fit(table, torch.arange(request.train_rows).numpy(), party)
        inputs, ids = torch.from_numpy(preprocessor.transform(table)), table.ids.tolist()
        record = Record(
            **request.model_dump(include=set(Record.__annotations__)),
            dataset=match["dataset"],
            fingerprint=match["fingerprint"],
            shape=list(preprocessor.shape),
            settings=party.stored(),
            preprocessing=preprocessor.state(),
        )
        model = PartyModel(record, party, store)
        warning = (
            exposure_warning(model.bottom) if isinstance(model.learner, BottomLearner) else None
        )
        if model.settings.reason_codes:
            ReasonCodes(model, model.settings.reason_codes)  # A wrong name shows before training.
        store.note([*table.notes, *preprocessor.notes, warning])
        save_tags(files.tags, ids, store.secret, rows)
        if not self._resident:
            cache = {"inputs": inputs, "ids": storage.pack_json(ids)}
            storage.save(files.rows, "party rows", {}, cache)
        write_reference(files.reference, inputs[: request.train_rows], preprocessor.feature_names)
        record.save(files.folder, {"rows": rows})
        self._training = Training(model, rows, ids, inputs, self._resident)
        return self._training

    def _resume(self, request: Step | Finish) -> Training:
        if self._training is not None and self._training.model.record.model == request.model:
            _check_record(self._training.model.record, request)
            return self._training
        record, tensors = load_record(self._store, request)
        if FORGOTTEN in tensors:
            raise RefusedError(Refusal.LOST_STATE, "Some rows of that training were forgotten.")
        model = PartyModel(record, self._party, self._store)
        if record.final is not None:
            model.load_final(tensors)
        if model.files.rows.exists():
            _, cache = storage.load(model.files.rows, "party rows")
            ids, inputs = storage.unpack_json(cache["ids"]), cache["inputs"]
        else:
            dataset = self._matcher.dataset(record.dataset)
            ids, inputs = dataset.preprocessed(record, tensors["rows"])
        self._training = Training(model, tensors["rows"], ids, inputs, self._resident)
        return self._training


def _check_record(record: Record, request: ModelRequest) -> None:
    expected = (request.party, request.model, request.manifest)
    if (record.party, record.model, record.manifest) != expected:
        raise RefusedError(Refusal.OTHER_MODEL)
