"""Decide whether a party answers a request, and find the data and the model it is about."""

import hmac
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from flwr_vfl import storage
from flwr_vfl.clients.bottom import exposure_warning
from flwr_vfl.clients.dataset import Dataset
from flwr_vfl.clients.model import PartyModel, Record
from flwr_vfl.clients.settings import Party
from flwr_vfl.clients.store import Store
from flwr_vfl.clients.training import Training, check_positions
from flwr_vfl.errors import InputError
from flwr_vfl.protocol import messages
from flwr_vfl.protocol.encoding import Encoding
from flwr_vfl.protocol.matching import answer_query, prove_ids, query_size
from flwr_vfl.protocol.messages import Embeddings, Finish, Match, Payload, Predict, Start, Step
from flwr_vfl.protocol.refusals import Refusal, RefusedError
from flwr_vfl.randomness import derive_key

if TYPE_CHECKING:
    from flwr_vfl.data.table import Table


class PartyNode:
    """One party at work.

    Parameters
    ----------
    resident : bool
        Whether this object answers all of the party's requests, as in the in-process runtime.
        Otherwise everything that the next request needs goes to the store.
    """

    def __init__(self, name: str, party: Party, store: Store, *, resident: bool = False) -> None:
        self.name, self.party, self.store, self._resident = name, party, store, resident
        self._datasets: dict[str, Dataset] = {}
        self._training: Training | None = None
        self._answered: dict[str, tuple[tuple[int, int], Embeddings | None]] = {}

    def answer(self, request: messages.Request) -> tuple[Payload, Encoding]:
        """Return the reply to `request` and its encoding, or raise `RefusedError`."""
        match request:
            case Match():
                return self._match(request), "lossless"
            case Predict():
                return self._predict(request), "lossless"
            case Start() | Step() | Finish():
                return self._train(request)
        return messages.Greeting(party=self.name), "lossless"

    def _match(self, request: Match) -> messages.Matches:
        self._allow(request.purpose)
        if request.blinded is None and self.party.private_matching_only:
            raise RefusedError(Refusal.NEEDS_PRIVATE_MATCHING)
        asked = query_size(request)
        if asked > self.party.max_ids:
            detail = f"A run asked about {asked:,} ids, and max_ids is {self.party.max_ids:,}."
            raise RefusedError(Refusal.TOO_MANY_IDS, detail)
        dataset = self.dataset(request.dataset)
        fingerprint = dataset.fingerprint()
        key = derive_key(self.store.secret, "matching", request.token)
        reply, rows = answer_query(request, dataset.table.ids.tolist(), key)
        fields = {
            "purpose": request.purpose,
            "dataset": dataset.name,
            "fingerprint": fingerprint,
            "asked": asked,
        }
        self.store.save_match(request.token, fields, torch.from_numpy(rows))
        self.store.log("match", purpose=request.purpose, dataset=dataset.name, ids_asked=asked)
        return reply

    def _predict(self, request: Predict) -> Embeddings:
        from flwr_vfl.data.preprocessing import Preprocessor

        self._allow("predict")
        record, tensors = self._record(request)
        if record.final is None:
            raise RefusedError(Refusal.UNKNOWN_MODEL, "That model's training never finished.")
        model = PartyModel(record, self.party, self.store)
        model.load_final(tensors)
        _, _, table = self._matched(request, request.token, "predict")
        inputs = Preprocessor.from_state(record.preprocessing).transform(table)
        self._note(table.notes)
        embeddings = model.embed("predict", table.ids.tolist(), torch.from_numpy(inputs))
        return Embeddings(width=model.width, embeddings=embeddings, weights=model.digest())

    def _train(self, request: Start | Step | Finish) -> tuple[Embeddings, Encoding]:
        self._allow("train")
        folder = self.store.model_folder(request.model)
        turn, (last, reply) = (request.attempt, request.number), self._last_answer(folder)
        if turn < last:
            raise RefusedError(Refusal.LATE)
        training = self._begin(request) if isinstance(request, Start) else self._resume(request)
        record = training.model.record
        self.dataset(record.dataset).check_unchanged(record.fingerprint)
        if turn > last or reply is None:
            if isinstance(request, Step) and record.final is not None:
                raise RefusedError(Refusal.FINISHED)
            if not self._resident or not isinstance(request, Step) or request.ends_epoch:
                storage.save(folder / "turn.safetensors", "turn", {"turn": turn})
            if isinstance(request, Finish):
                reply = training.finish(request)
                (folder / "rows.safetensors").unlink(missing_ok=True)
                self._training = None
            else:
                reply = (
                    training.step(request) if isinstance(request, Step) else training.start(request)
                )
            self._answered[request.model] = turn, reply
        return reply, "lossless" if isinstance(request, Finish) else record.encoding

    def _last_answer(self, folder: Path) -> tuple[tuple[int, int], Embeddings | None]:
        if folder.name in self._answered:
            return self._answered[folder.name]
        path = folder / "turn.safetensors"
        return (tuple(storage.load(path, "turn")[0]["turn"]) if path.exists() else (0, 0)), None

    def _begin(self, request: Start) -> Training:
        from flwr_vfl.data.preprocessing import Preprocessor

        folder = self.store.model_folder(request.model)
        if (folder / "model.safetensors").exists() and self._record(request)[0].final is not None:
            raise RefusedError(Refusal.FINISHED)
        if not 0 < request.train_rows <= len(request.handles) - request.validation_rows:
            raise RefusedError(Refusal.MALFORMED, "The request's row counts do not add up.")
        match, rows, table = self._matched(request, request.model, "train")
        preprocessor = Preprocessor.fit(table, torch.arange(request.train_rows).numpy(), self.party)
        inputs, ids = torch.from_numpy(preprocessor.transform(table)), table.ids.tolist()
        record = Record(
            **request.model_dump(include=set(Record.__annotations__)),
            dataset=match["dataset"],
            fingerprint=match["fingerprint"],
            shape=list(preprocessor.shape),
            settings=self.party.stored(),
            preprocessing=preprocessor.state(),
        )
        model = PartyModel(record, self.party, self.store)
        self._note([*table.notes, *preprocessor.notes, exposure_warning(model.bottom)])
        if not self._resident:
            cache = {"inputs": inputs, "ids": storage.pack_json(ids)}
            storage.save(folder / "rows.safetensors", "party rows", {}, cache)
        record.save(folder, {"rows": rows})
        self._training = Training(model, rows, ids, inputs, self._resident)
        return self._training

    def _resume(self, request: Step | Finish) -> Training:
        if self._training is not None and self._training.model.record.model == request.model:
            self._check_record(self._training.model.record, request)
            return self._training
        record, tensors = self._record(request)
        model = PartyModel(record, self.party, self.store)
        if record.final is not None:
            model.load_final(tensors)
        if (model.folder / "rows.safetensors").exists():
            _, cache = storage.load(model.folder / "rows.safetensors", "party rows")
            ids, inputs = storage.unpack_json(cache["ids"]), cache["inputs"]
        else:
            ids, inputs = self.dataset(record.dataset).preprocessed(record, tensors["rows"])
        self._training = Training(model, tensors["rows"], ids, inputs, self._resident)
        return self._training

    def _record(self, request: messages.ModelRequest) -> tuple[Record, dict[str, Tensor]]:
        folder = self.store.model_folder(request.model)
        if not (folder / "model.safetensors").exists():
            detail = f"{self.store.folder} does not hold the model {request.model}."
            raise RefusedError(Refusal.UNKNOWN_MODEL, f"{detail} Use the store that trained it.")
        record, tensors = Record.load(folder)
        self._check_record(record, request)
        return record, tensors

    def _check_record(self, record: Record, request: messages.ModelRequest) -> None:
        expected = (request.party, request.model, request.manifest)
        if request.party != self.name or (record.party, record.model, record.manifest) != expected:
            raise RefusedError(Refusal.OTHER_MODEL)

    def _matched(
        self, request: Start | Predict, token: str, purpose: str
    ) -> tuple[dict[str, Any], Tensor, "Table"]:
        """Return the match `token`, and the rows that the request's handles stand for."""
        match, rows = self.store.load_match(token)
        if match["purpose"] != purpose or len(request.handles) > match["asked"]:
            raise RefusedError(Refusal.NOT_ALLOWED, "The request goes beyond what was matched.")
        check_positions(request.handles, len(rows))
        dataset = self.dataset(match["dataset"])
        dataset.check_unchanged(match["fingerprint"])
        rows = rows[request.handles]
        table = dataset.table.take(rows.numpy())
        dataset.forget()
        if not hmac.compare_digest(request.proof, prove_ids(token, table.ids.tolist())):
            raise RefusedError(Refusal.NOT_ALLOWED, "The label holder does not know these ids.")
        if not table.has_features:
            raise InputError(f"{table.name} has no column but the id. Add the party's features.")
        return match, rows, table

    def dataset(self, name: str) -> Dataset:
        """Return one of the party's data sets."""
        if name not in self._datasets:
            self._datasets[name] = Dataset(self.name, self.party, name)
        return self._datasets[name]

    def _allow(self, purpose: str) -> None:
        if self.party.allow not in ("both", purpose):
            detail = f"A run asked to {purpose}, and 'allow' is '{self.party.allow}'."
            raise RefusedError(Refusal.NOT_ALLOWED, detail)

    def _note(self, notes: list[str] | list[str | None]) -> None:
        for note in dict.fromkeys(filter(None, notes)):
            self.store.log("note", text=note)
