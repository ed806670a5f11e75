"""Runs between a label holder and its parties, and their messages as JSON.

The first release ran these same functions to record ``peers.zip``.
"""

import base64
import shutil
from unittest import mock

import tomli_w
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, RecordDict

from flwr_vfl import VerticalStrategy, party_app, predict_on_grid
from flwr_vfl.runtimes.local import LocalGrid
from tests.compatibility.cases import SMALL

TRAININGS = {"epoch": {}, "batch": {"schedule": "batch", "batch_size": 64}}
RUNS = {"epoch": "ab", "batch": "a", "predict": "abc"}
_MODEL = "binary-own-features"

IDS = {"label holder": ["007", "é", "9", "x y"], "party": ["x y", "1", "007"]}
KEYS = {"label holder": b"h" * 32, "party": b"p" * 32}


def to_json(content):
    def plain(record):
        if isinstance(record, ConfigRecord):
            return dict(record)
        return {
            name: [a.dtype, list(a.shape), a.stype, base64.b64encode(a.data).decode()]
            for name, a in record.items()
        }

    return {name: plain(record) for name, record in content.items()}


def from_json(records):
    arrays = {
        name: Array(dtype, tuple(shape), stype, base64.b64decode(data))
        for name, (dtype, shape, stype, data) in records["vfl.arrays"].items()
    }
    return RecordDict({"vfl": ConfigRecord(records["vfl"]), "vfl.arrays": ArrayRecord(arrays)})


def deployed_party(run, name, stores, folder):
    """Return a function from a message to the reply of a party with the first release's store."""
    shutil.copytree(stores / _MODEL / "parties" / name, folder / name)
    data = stores / "data" / f"{name}{'-new' if run == 'predict' else ''}.csv"
    keys = {"name": name, "store": name, "data": str(data), "private_matching_only": False}
    (file := folder / f"{name}.toml").write_text(tomli_w.dumps(keys | SMALL | {"device": "cpu"}))
    app, context = party_app(), Context(0, 1, {"vfl-party": str(file)}, RecordDict(), {})
    return lambda message: app(message, context)


def label_holder(run, parties, stores, folder):
    """Train or predict with the first release's store. `parties` are functions of a message."""
    grid = LocalGrid(
        lambda message, context: parties[context.node_config["partition-id"]](message), len(parties)
    )
    data, store = stores / "data", shutil.copytree(stores / _MODEL / "server", folder / "server")
    common = {"store": store, "matching": "plain", "device": "cpu"}
    # A model's id and a prediction's token are random, and proofs depend on them.
    with mock.patch("secrets.token_hex", lambda length: "ab" * length):
        if run == "predict":
            return predict_on_grid(grid, rows=data / "own-new.csv", certify=True, **common)
        job = {"labels": data / "binary.csv", "target": "y", "parties": list(RUNS[run])}
        settings = {"model": "second", "defense": "none", "early_stopping": 0} | TRAININGS[run]
        strategy = VerticalStrategy(**job, **common, **settings)
        strategy.start(grid, num_rounds=2)
        return strategy.metrics
