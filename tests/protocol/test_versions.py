"""Pins the wire protocol and the stored files, as ``docs/formats.md`` gives them.

If one of these fails, other installations and stored models would break. Undo the change, or
raise the version and keep reading the old one.
"""

import json
import math
import re

import pandas as pd
import pytest
import safetensors.torch
import torch

import flwr_vfl
from flwr_vfl.clients.training import Training
from flwr_vfl.protocol import messages
from flwr_vfl.protocol.encoding import encode
from flwr_vfl.protocol.envelope import PROTOCOL_VERSION
from flwr_vfl.protocol.matching import prove_ids, query_fields
from flwr_vfl.protocol.refusals import Refusal
from flwr_vfl.protocol.wire import pack
from flwr_vfl.randomness import derive_key
from flwr_vfl.schedules import SCHEDULES
from flwr_vfl.simulation.job import strategy_of
from flwr_vfl.simulation.parties import party_store
from flwr_vfl.store import storage
from tests.federations import grid_of, make_job, tables

MODEL, MANIFEST = "a" * 32, "b" * 64
TRAINING = "party model manifest attempt number"
FIELDS = {
    "query.vfl_hello": ("", "party polls"),
    "query.vfl_match": ("token dataset ids blinded", "rows held reblinded offered"),
    "train.vfl_start": (
        f"{TRAINING} schedule name encoding handles proof train_rows validation_rows",
        EMBEDDINGS := "width embeddings validation weights levels",
    ),
    "train.vfl_step": (
        f"{TRAINING} schedule version keep",
        EMBEDDINGS,
    ),
    "evaluate.vfl_finish": (f"{TRAINING} version", EMBEDDINGS),
    "evaluate.vfl_lookup": (
        "party model manifest token dataset ids blinded table repeated",
        "weights width precision held rows table evaluated",
    ),
}
# What each schedule adds to a start, a step and their reply.
SCHEDULE_FIELDS = {
    "epoch": ("", "gradient rate", ""),
    "batch": ("batch", "gradient batch ends_epoch", ""),
    "one-shot": (
        "loss scores",
        "gradient sample_weights stage base deviations ciphertexts integers sums",
        "sums features",
    ),
}
REFUSALS = """
FAILED MALFORMED PROTOCOL BAD_DATA UNKNOWN_DATASET DATA_CHANGED UNKNOWN_MODEL OTHER_MODEL FINISHED
LATE LOST_STATE NOT_ALLOWED TOO_MANY_IDS RELEASE_LIMIT NEEDS_PRIVATE_MATCHING TOO_LARGE PENDING
TABLE_TOO_LARGE NEEDS_LEVELS_OFF
"""
# For each file: its kind, its fields, and its tensors' names up to the first slash.
LAYOUT = {
    "party/matches/N.safetensors": ("match", "purpose dataset fingerprint asked", "rows"),
    "party/models/N/model.safetensors": (
        "party model",
        "party model manifest dataset fingerprint schedule encoding train_rows validation_rows "
        "shape settings preprocessing final loss scores name",
        "epoch levels rows weights",
    ),
    "party/models/N/reference.safetensors": ("drift reference", "columns", "columns"),
    "party/models/N/rows.safetensors": ("party rows", "", "ids inputs"),
    "party/models/N/tags.safetensors": ("row tags", "", "rows tags"),
    "party/models/N/turn.safetensors": ("turn", "turn", ""),
    "party/models/N/version-N.safetensors": ("party version", "epoch", "weights"),
    "party/recent-sums.safetensors": ("ledger", "recent", ""),
    "party/recent-versions.safetensors": ("ledger", "recent", ""),
    "party/released-bits.safetensors": ("ledger", "bits", ""),
    "party/released.safetensors": ("ledger", "versions", ""),
    "party/secret.safetensors": ("secret", "secret", ""),
    "server/models/default/checkpoint.safetensors": (
        "checkpoint",
        "job digest format labels preprocessing model attempt widths invalid teams kept facts",
        "head held teams",
    ),
    "server/models/default/embeddings.safetensors": (
        "embeddings",
        "parties",
        "blocks mask rows split targets",
    ),
    "server/models/default/evaluation.safetensors": ("evaluation", "groups", "rows scores targets"),
    "server/models/default/manifest.json": (
        "manifest",
        "model digest parties widths weights target settings preprocessing hooks levels kept "
        "format libraries",
        "",
    ),
    "server/models/default/model.safetensors": (
        "model",
        "model",
        "baseline head hooks levels scale",
    ),
    "server/models/default/reference.safetensors": ("drift reference", "columns", "a b c"),
    "server/models/default/tags.safetensors": ("row tags", "", "rows tags"),
    "server/privacy.json": ("privacy ledger", "parties", ""),
    "server/secret.safetensors": ("secret", "secret", ""),
}
# The tensors of the default defence, by hook, without the numbers of parties and layers.
DEFENCE = {
    "1": "layout/outputs layout/suspect layout/widths own.autoencoder.decoder "
    "own.autoencoder.encoder own.alarms.thresholds own.whitening scaler.centre scaler.radius "
    "scaler.spread",
    "2": "widths checkable gains envelope.centre envelope.directions envelope.extremes "
    "envelope.whitening",
    "3": "layout/outputs layout/suspect layout/widths own.enforced own.heads "
    "own.slack scaler.centre scaler.radius scaler.spread",
}


def test_the_messages_and_their_fields():
    assert PROTOCOL_VERSION == 2
    assert {
        kind.message_type: (" ".join(kind.model_fields), " ".join(kind.reply.model_fields))
        for kind in messages.REQUESTS
    } == FIELDS
    for name, schedule in SCHEDULES.items():
        kinds = schedule.start, schedule.step, schedule.reply
        bases = messages.Start, messages.Step, messages.Embeddings
        for kind, base, own in zip(kinds, bases, SCHEDULE_FIELDS[name], strict=True):
            assert list(kind.model_fields) == [*base.model_fields, *own.split()]
    assert {r.value: r.name for r in Refusal} == dict(enumerate(REFUSALS.split(), 100))


def test_the_bytes_of_a_message():
    content = pack(messages.Embeddings(width=2, embeddings=torch.tensor([[1.0, -2.0]])))
    assert set(content) == {"vfl", "vfl.arrays"}
    assert dict(content["vfl"]) == {"protocol": 2, "header": '{"width": 2}', "checksum": 1945244866}


@pytest.mark.parametrize(
    ("encoding", "expected"),
    [
        ("lossless", ("flwr_vfl.raw", "float32", "0000803f000000c0")),
        ("float16", ("flwr_vfl.scaled", "float16", "0040003800bc")),
        ("int8", ("flwr_vfl.scaled", "int8", "00404081")),
    ],
)
def test_the_bytes_of_an_array(encoding, expected):
    array = encode(torch.tensor([[1.0, -2.0]]), encoding)
    assert (array.stype, array.dtype, array.data.hex()) == expected


def test_keys_blinded_ids_and_proofs():
    blinded = query_fields(["007"], "private", b"key")["blinded"].numpy().tobytes()
    assert derive_key(b"secret", "purpose", 1).hex()[:16] == "ae6ac2f2f076884b"
    assert blinded.hex()[:16] == "a161b043a28d2809"
    assert prove_ids(MODEL, ["007", "é"])[:16] == "1c6096b69b359fb9"


@pytest.mark.slow
def test_the_files_of_a_default_training(tmp_path, quick, monkeypatch):
    job = make_job(tables(60), tmp_path, party={"max_versions": 9, "max_versions_per_month": 4})
    layout, defence = {}, {}

    def look(number, arrays):
        for path in tmp_path.rglob("*.*"):
            name = re.sub(r"[0-9a-f]{32}|\d+", "N", path.relative_to(tmp_path).as_posix())
            if path.suffix == ".safetensors":
                with safetensors.safe_open(path, "pt") as file:
                    fields = json.loads(file.metadata()["flwr_vfl"])
                    tensors = set(file.keys()) - {"regularised", "rescaling", "top"}
            elif path.name in ("manifest.json", "privacy.json"):
                fields, tensors = json.loads(path.read_text()), []
            else:
                continue
            assert fields.pop("format_version") == storage.FORMAT_VERSION == 3
            groups = " ".join(sorted({key.partition("/")[0] for key in tensors}))
            kind, _ = fields.pop("kind"), fields.pop("checksum", None)
            if not name.endswith("version-N.safetensors") or fields["epoch"]:
                layout[re.sub("^parties/.", "party", name)] = (kind, " ".join(fields), groups)
            for key in (key for key in tensors if kind == "model" and key.startswith("hooks/")):
                _, hook, rest = key.split("/", 2)
                defence.setdefault(hook, set()).add(re.sub(r"\.\d.*", "", rest))

    def finish(training, request):
        look(1, None)
        return finishing(training, request)

    finishing, strategy = Training.finish, strategy_of(job)
    monkeypatch.setattr(Training, "finish", finish)
    strategy.settings = strategy.settings.simulated(encrypts=False)
    strategy.start(grid_of(job, resident=False), evaluate_fn=look)
    assert layout == LAYOUT
    assert defence == {hook: set(names.split()) for hook, names in DEFENCE.items()}


def test_what_a_scorecard_adds_to_a_partys_store(tmp_path):
    flwr_vfl.train(**tables(60, ["a"]), out=tmp_path, scorecard=True, party={"levels": 4})
    store = party_store(tmp_path, "a")
    (folder,) = store.folder.glob("models/*/")
    fields, tensors = storage.load(folder / "model.safetensors", "party model")
    assert (fields["schedule"], fields["loss"], fields["scores"]) == ("one-shot", "logistic", 1)
    names = {re.sub(r"\d", "N", name) for name in tensors}
    assert names == {
        "epoch",
        "rows",
        "levels",
        "weights/folds",
        "weights/offset",
        "weights/N/boosters",
        "weights/N/readings",
    }
    ledger = storage.load(store.folder / "released-bits.safetensors", "ledger")[0]
    assert set(ledger["bits"].values()) == {e["bits"] for e in store.read_log("release")} == {2}


def write(path, kind, fields, shapes):
    """Write a version 1 file without the product's help. A shape gets numbers exact in binary."""

    def filled(shape):
        return ((torch.arange(math.prod(shape)) * 7 % 11 - 5) / 16).view(shape)

    tensors = {name: s.clone() if torch.is_tensor(s) else filled(s) for name, s in shapes.items()}
    header = json.dumps({"kind": kind, "format_version": 1, **fields})
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(tensors, path, {"flwr_vfl": header})


def dense(prefix, layers):
    """Return the shapes of dense layers, given their outputs and inputs by position."""
    weights = {f"{prefix}{index}.weight": shape for index, shape in layers.items()}
    return weights | {f"{prefix}{index}.bias": shape[:1] for index, shape in layers.items()}


def version_1_model(out, parties, defense, hooks):
    """Write a model whose parties all have one bottom, and whose hooks have these tensors."""
    number = {
        "parser": {"kind": "number", "decimal": ".", "order": None},
        "scaler": {
            "centre": [1.0],
            "spread": [2.0],
            "low": [-4.0],
            "high": [4.0],
            "mean": [0.0],
            "deviation": [0.5],
        },
        "flags_missing": False,
        "periods": [],
    }
    columns = [["x", number], ["z", number]]
    preprocessing = {"format": 1, "columns": columns, "array": None, "description": [], "notes": []}
    record = {
        **{"model": MODEL, "manifest": MANIFEST, "dataset": "train"},
        **{"fingerprint": {}, "schedule": "epoch", "encoding": "int8", "final": 3},
        **{"train_rows": 7, "validation_rows": 1, "shape": [2], "preprocessing": preprocessing},
        "settings": {"bottom": {"use": "mlp", "settings": {}}, "width": None, "rotation": "auto"},
    }
    bottom = dense("weights/", {1: [64, 2], 3: [64, 64], 5: [16, 64]})
    bottom |= {"weights/1.rotation.matrix": [2, 2], "epoch": [], "rows": [0]}
    for party in parties:
        store, fields = out / "parties" / party, record | {"party": party}
        write(store / "secret.safetensors", "secret", {"secret": "01" * 32}, {})
        write(store / "models" / MODEL / "model.safetensors", "party model", fields, bottom)
    folder, hidden = out / "server" / "models" / "default", 64 if len(parties) == 1 else 128
    head = dense("head/", {0: [hidden, 16 * len(parties)], 2: [2, hidden]})
    tensors = head | hooks | {"baseline": [2], "scale": [0]}
    write(folder / "model.safetensors", "model", {"model": MODEL}, tensors)
    manifest = {
        **{"kind": "manifest", "format_version": 1, "model": MODEL, "digest": MANIFEST},
        **{"parties": parties, "widths": [16] * len(parties)},
        **{"preprocessing": None, "libraries": {}},
        "weights": dict.fromkeys(parties, "35395299964e7d44cd6f4c3bdfc9f571"),
        "target": {"kind": "binary", "columns": ["y"], "classes": ["no", "yes"]},
        "settings": {"target": "y", "defense": defense, "hooks": []},
    }
    (folder / "manifest.json").write_text(json.dumps(manifest))


ROWS = pd.DataFrame({"id": ["1", "2", "3"], "x": [0.5, -3, 40], "z": [2, 3.5, None]})


def test_a_version_1_model_predicts_as_it_did(tmp_path):
    version_1_model(tmp_path, ["bank"], "none", {})
    frame = flwr_vfl.predict(tmp_path, {"bank": ROWS})
    assert frame["probability"].tolist() == pytest.approx([0.91338, 0.7115, 0.08252], abs=1e-4)


def test_a_defended_version_1_model_predicts_as_it_did(tmp_path):
    common = {
        "layout/widths": torch.tensor([16] * 3),
        "layout/suspect": torch.tensor([True] * 3),
        "layout/outputs": torch.tensor(2),
        "scaler.centre": [48],
        "scaler.spread": torch.full([48], 4.0),
        "scaler.radius": torch.full([3], 99.0),
    }
    search = dense("own.autoencoder.encoder.", {0: [96, 51], 2: [32, 96]})
    search |= dense("own.autoencoder.decoder.", {0: [96, 32]})
    search |= {"own.autoencoder.decoder.2.weight": [48, 96], "own.whitening": torch.eye(48)}
    search["own.alarms.thresholds"] = torch.tensor([[1e3, 1e3, 1e-3], [1e3, 1e3, 1e3]])
    consensus = {"own.enforced": torch.tensor([True] * 3), "own.slack": [3, 2]}
    for panel in range(3):
        consensus |= dense(f"own.heads.{panel}.", {0: [64, 16], 2: [2, 64]})
    hooks = storage.nest("hooks/1", common | search) | storage.nest("hooks/2", common | consensus)
    version_1_model(tmp_path, ["a", "b", "c"], "rvfr", hooks)

    frame = flwr_vfl.predict(tmp_path, {"a": ROWS, "b": ROWS[:2], "c": ROWS}, certify=True)
    assert frame["suspects"].tolist() == ["a|c", "c", ""]
    assert frame["certified"].tolist() == [False, True, True]
    assert frame["probability"].tolist() == pytest.approx([0.50257, 2.5134e-41, 0.49748], 1e-3, 0)
