"""One deployed party, and a label holder that sends it whatever a test wants."""

import tomli_w
import torch
from flwr.app import Context, RecordDict

from flwr_vfl import party_app
from flwr_vfl.clients.store import Store
from flwr_vfl.protocol.encoding import encode, unpack_rows
from flwr_vfl.protocol.envelope import seal
from flwr_vfl.protocol.matching import prove_ids, query_fields, read_handles
from flwr_vfl.protocol.messages import Finish, Lookup, Match, Start, Step
from flwr_vfl.protocol.refusals import Refusal
from flwr_vfl.protocol.wire import address, unpack
from flwr_vfl.store.storage import pack_json
from tests.federations import tables

MODEL, MANIFEST, TOKEN = "a" * 32, "b" * 64, "c" * 32
IDS = [f"{row:05d}" for row in range(20)]
HEADER = {"party": "bank", "model": MODEL, "manifest": MANIFEST}


class Caller:
    """Each request returns its reply or its `Refusal`. Keywords replace fields, unchecked."""

    def __init__(self, folder):
        self.file, self.store = folder / "party.toml", Store(folder / "store")
        self.data, self.app, self.run = folder / "bank.csv", party_app(), 1
        tables(30, ["bank"])["parties"]["bank"].to_csv(self.data, index=False)
        self.context = Context(1, 7, {"vfl-party": str(self.file)}, RecordDict(), {})
        self.handles = torch.zeros(0, dtype=torch.int32)
        self.configure()

    def configure(self, **keys):
        keys = {"name": "bank", "store": "store", "data": "bank.csv", "levels": "off"} | keys
        self.file.write_text(tomli_w.dumps(keys))

    def send(self, kind, **fields):
        arrays = {n: encode(v, "lossless") for n, v in fields.items() if torch.is_tensor(v)}
        return self.send_content(kind, seal({n: fields[n] for n in fields - arrays.keys()}, arrays))

    def send_content(self, kind, content):
        message = address(content, kind.message_type, 7)
        vars(message.metadata)["_run_id"] = self.run
        reply = self.app(message, self.context)
        if reply.has_content():
            return unpack(kind.reply, reply.content)
        assert reply.error.reason == Refusal(reply.error.code).sentence
        return Refusal(reply.error.code)

    def match(self, asked=IDS, matching="private", **fields):
        query = {"token": MODEL, "dataset": "train"}
        reply = self.send(Match, **query | query_fields(asked, matching, b"key") | fields)
        if not isinstance(reply, Refusal):
            self.handles = read_handles(reply, len(asked), matching, b"key")
        return reply

    def start(self, **fields):
        rows = {"handles": self.handles, "train_rows": 12, "validation_rows": 4}
        how = {
            "name": "churn",
            "schedule": "epoch",
            "encoding": "lossless",
            "proof": prove_ids(MODEL, IDS),
        }
        return self.send(Start, **HEADER | {"attempt": 0, "number": 0} | rows | how | fields)

    def step(self, version=0, **fields):
        turn = {"attempt": 0, "number": version + 1, "schedule": "epoch", "version": version}
        return self.send(Step, **HEADER | turn | {"gradient": torch.ones(12, 16)} | fields)

    def finish(self, version=0, **fields):
        turn = {"attempt": 0, "number": 99, "version": version}
        return self.send(Finish, **HEADER | turn | fields)

    def predict(self, asked=IDS, **fields):
        """Look the ids up in the clear, and return their embeddings."""
        self.file.write_text("private_matching_only = false\n" + (before := self.file.read_text()))
        query = {"token": TOKEN, "dataset": "train", "ids": pack_json(asked)}
        reply = self.send(Lookup, **HEADER | query | fields)
        self.file.write_text(before)
        if isinstance(reply, Refusal):
            return reply
        return torch.from_numpy(unpack_rows(reply.rows.numpy(), reply.width, reply.precision)[0])

    def started(self):
        self.match()
        return self.start()

    def ready_to_predict(self):
        self.started()
        self.finish()

    def last_refusal(self):
        return self.store.read_log("refusal")[-1]["detail"]
