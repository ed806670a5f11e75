"""Every part gives the CPU's results on CUDA. Without a GPU, a mock still finds mixed devices."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from flwr_vfl import PartyHook, attacks, predict, train
from flwr_vfl.attacks.fsha import Hijack
from flwr_vfl.attacks.known_pairs import KnownPairs
from flwr_vfl.attacks.known_weights import KnownWeights
from flwr_vfl.attacks.label_inference import LabelInference
from flwr_vfl.attacks.unsplit import UnSplit
from flwr_vfl.audit.report import AuditSettings, audit
from flwr_vfl.defenses.numerical.autoencoder import Autoencoder, fit_robust_autoencoder
from flwr_vfl.defenses.numerical.descent import purify
from flwr_vfl.devices import choose_device
from flwr_vfl.errors import InputError
from flwr_vfl.heads.head import fit_head, mlp_head
from flwr_vfl.models.task import Task
from flwr_vfl.randomness import seeded
from flwr_vfl.store import storage
from tests import mock_gpu
from tests.federations import party_weights, tables, write

pytestmark = pytest.mark.slow

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
# Rounding differs between devices, and training amplifies it, so exact comparisons are in float64.
EPOCH = {"schedule": "epoch"}
EXACT = {"precision": "float64", "wire": "lossless", "seed": 0, "rounds": 2}
KNOWN = [f"{row:05d}" for row in range(10)]


@pytest.fixture(params=["mock", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])])
def agree(request, monkeypatch, quick):
    """Return a function that checks ``compute("cuda")`` against ``compute("cpu")``."""
    monkeypatch.setattr("flwr_vfl.defenses.numerical.autoencoder._STEPS_PER_ROUND", 2)
    monkeypatch.setattr("flwr_vfl.defenses.numerical.descent._MOST_CHECKS", 2)
    # Noise is keyed by the weights' last bit, in which two devices differ.
    monkeypatch.setattr("flwr_vfl.clients.model.PartyModel.digest", lambda *_: "0" * 32)
    stream = property(lambda context: torch.Generator().manual_seed(context.step))
    monkeypatch.setattr("flwr_vfl.hooks.party.PartyContext.generator", stream)

    def on_cuda(compute):
        before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
        result = compute("cuda")
        assert torch.cuda.memory_stats()["allocation.all.allocated"] > before
        return result

    def on_mock(compute):
        devices = {"cpu": torch.device("cpu"), "cuda": mock_gpu.DEVICE}
        with_gpu = SimpleNamespace(device=devices.get, cuda=SimpleNamespace(is_available=lambda: 1))
        monkeypatch.setattr("flwr_vfl.devices.torch", with_gpu)
        monkeypatch.setattr("flwr_vfl.devices.make_cuda_repeatable", lambda: None)
        with mock_gpu.MockGpu() as gpu:
            result = compute("cuda")
        assert gpu.operations
        return result

    def check(compute, tolerance=1e-4):
        expected = compute("cpu")
        actual = (on_cuda if request.param == "cuda" else on_mock)(compute)
        if isinstance(expected, pd.DataFrame):
            pd.testing.assert_frame_equal(actual, expected, atol=tolerance)
        else:
            torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)

    return check


class OnDevice(PartyHook):
    def __init__(self, device):
        self.device = device

    def on_release(self, embeddings, context):
        assert embeddings.device.type == choose_device(self.device).type
        assert embeddings.device == context.inputs.device
        return embeddings


def trained(keys, out, device, party=(), attack=(), **settings):
    """Train on `device`, with `attack` as the last party's hooks."""
    last = max(keys["parties"])
    parties = keys["parties"] | {last: {"data": keys["parties"][last], "hooks": attack}}
    party = {"hooks": [OnDevice(device)], **dict(party)}
    train(**keys | EXACT | settings | {"parties": parties}, party=party, device=device, out=out)


def predicted(keys, out, device, attack=(), **settings):
    parties = {name: {"data": data, "hooks": []} for name, data in keys["parties"].items()}
    parties[max(parties)]["hooks"] = attack
    return predict(out, parties, rows=keys["labels"], device=device, **settings)


def gappy(regression=False):
    """A job with own features, in which one party lacks some rows."""
    keys = tables(rows=120, classes=3)
    keys["parties"]["b"] = keys["parties"]["b"].iloc[15:]
    keys["labels"]["own"] = np.random.default_rng(0).normal(size=120)
    if regression:
        keys["labels"]["y"] += keys["parties"]["a"]["x0"]
    return keys


def images():
    keys = tables(rows=60, parties=("a",))
    pixels = np.random.default_rng(0).integers(256, size=(60, 6, 6, 3), dtype=np.uint8)
    return keys | {"parties": {"a": (keys["labels"]["id"].to_numpy(), pixels)}}


@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        pytest.param(gappy(), {}, id="default"),
        pytest.param(gappy(), EPOCH, id="epoch"),
        pytest.param(gappy(regression=True), {"liars": 1}, id="regression"),
        pytest.param(gappy(), {"defense": "laplace", "schedule": "batch"}, id="batch"),
        pytest.param(
            gappy(), {"defense": "sparsify", "label_epsilon": 2, **EPOCH}, id="flipped labels"
        ),
        pytest.param(
            gappy(),
            {
                "defense": "none",
                "party": {"privacy": "strict", "optimizer": "invariant-adam"},
                **EPOCH,
            },
            id="release limits",
        ),
        pytest.param(images(), {"defense": "none", "party": {"bottom": "cnn"}, **EPOCH}, id="cnn"),
        pytest.param(gappy(), {"defense": "none", "party": {"bottom": "mlp"}}, id="mlp on sums"),
        pytest.param(
            images(), {"defense": "none", "party": {"bottom": "mixer"}, **EPOCH}, id="mixer"
        ),
        pytest.param(
            images(),
            {"defense": "none", "party": {"bottom": "resnet"}, "rounds": 1, **EPOCH},
            id="resnet",
        ),
        pytest.param(gappy(), {"defense": "vflip", **EPOCH}, id="vflip"),
        pytest.param(gappy(), {"defense": "rvfr-paper", **EPOCH}, id="rvfr-paper"),
        pytest.param(gappy(), {"defense": "rvfr-converged", **EPOCH}, id="rvfr-converged"),
        pytest.param(tables(600), {}, id="checked parties"),
        pytest.param(gappy(), {"scorecard": True, "max_influence": 1}, id="scorecard"),
    ],
)
def test_training_and_prediction(agree, tmp_path, keys, settings, request):
    if request.node.callspec.id == "mock-resnet":
        pytest.skip("half a minute in float64 on a CPU, and the CNN covers the same code")

    def compute(device):
        trained(keys, tmp_path / device, device, **settings)
        return predicted(keys, tmp_path / device, device)

    agree(compute)


@pytest.mark.parametrize(
    "attack",
    [
        attacks.GradientReplacement(known=KNOWN, share=0.1, triggered=True),
        attacks.BadVfl(known=KNOWN, share=0.1, triggered=True),
        attacks.Villain(known=KNOWN, share=0.1, triggered=True),
        attacks.Swap(known=KNOWN),
        attacks.Noise(share=0.5),
        attacks.Withhold(share=0.5),
    ],
    ids=lambda attack: type(attack).__name__,
)
def test_lies_and_backdoors(agree, tmp_path, attack):
    def compute(device):
        trained(keys := tables(rows=80), tmp_path / device, device, attack=[attack], defense="none")
        return predicted(keys, tmp_path / device, device, [attack])

    agree(compute)


def test_white_box_attacks_through_the_defence(agree, tmp_path, monkeypatch):
    monkeypatch.setattr("flwr_vfl.attacks.adaptive._STEPS", 5)
    keys = tables(rows=80)

    def compute(device):
        trained(keys, out := tmp_path / device, device)
        insiders = (
            kind(folder=out, data=keys["parties"]) for kind in (attacks.Fgsm, attacks.WhiteBox)
        )
        return pd.concat(predicted(keys, out, device, [one], certify=True) for one in insiders)

    agree(compute, 1e-2)


def test_float32_reaches_the_same_score(agree, tmp_path):
    def compute(device):
        keys = tables(rows=600) | {"seed": 0, "rounds": 3}
        return train(**keys, device=device, out=tmp_path / device)["test"]["auc"]

    agree(compute, 0.01)


@pytest.mark.parametrize("settings", [{}, {"scorecard": True}], ids=["default", "scorecard"])
def test_weights_sealed_tables_and_explanations(agree, tmp_path, settings):
    keys = gappy()
    keys["labels"]["w"] = np.arange(120) % 3 + 1

    def compute(device):
        trained(keys, out := tmp_path / device, device, weight="w", **settings)
        frame = predicted(keys, out, device, matching="private", explain=True, certify=True)
        return torch.tensor(frame.filter(regex="probability|points").to_numpy())

    agree(compute)


@pytest.mark.parametrize("settings", [{}, {"scorecard": True}], ids=["default", "scorecard"])
def test_the_audit(agree, tmp_path, monkeypatch, settings):
    monkeypatch.setattr("flwr_vfl.attacks.adaptive._STEPS", 5)

    def compute(device):
        trained(tables(rows=80), out := tmp_path / device, device, **settings)
        audit(out / "server", AuditSettings(only="robustness", device=device))
        findings = storage.load_json(out / "server" / "audit.json", "audit")["contributions"]
        return [party["shapley"] for party in findings["parties"].values()]

    agree(compute, 0.02)


@pytest.mark.gpu
@NO_GPU
def test_a_whole_audit_runs(tmp_path, quick):
    train(**write(tables(200), tmp_path), out=tmp_path / "model", seed=0, rounds=2, device="cuda")
    assert audit(tmp_path / "model", AuditSettings(device="cuda"))[0].exists()


@pytest.mark.gpu
@NO_GPU
@pytest.mark.parametrize("bottom", ["mlp", "cnn", "resnet", "mixer"])
def test_a_float32_training_repeats_bit_for_bit(tmp_path, quick, bottom):
    keys = images() | {"party": {"bottom": bottom}, "defense": "none", "seed": 0, "rounds": 2}
    for name in ("first", "second"):
        train(**keys, device="cuda", out=tmp_path / name)
    first, second = (party_weights(tmp_path / name, "a") for name in ("first", "second"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_choosing_cuda_makes_its_kernels_repeatable(monkeypatch):
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "use_deterministic_algorithms", asked := mock.Mock())
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: False)
    cudnn.deterministic, cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = False, *[True] * 3
    choose_device("auto")
    assert (cudnn.deterministic, asked.call_args.args) == (True, (True,))
    assert not any([cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32])


def rows_on(device, *shape):
    drawn = torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return drawn.to(choose_device(device))


def test_head(agree):
    def compute(device):
        features = rows_on(device, 100, 6)
        with seeded(0):
            head = mlp_head(6, 3).to(features)
        rows = features, features[:, :3].argmax(1)
        fit_head(head, Task("multiclass", 3), rows, rows, torch.Generator().manual_seed(0))
        return head(features).cpu()

    agree(compute)


@pytest.mark.parametrize("paper", [True, False], ids=["as published", "converged"])
def test_autoencoder_and_purifier(agree, paper):
    def compute(device):
        rows, widths = rows_on(device, 40, 2) @ rows_on(device, 2, 9), [2, 3, 4]
        mask, generator = rows_on(device, 40, 3) > -1.5, torch.Generator().manual_seed(0)
        with seeded(0):
            model = Autoencoder(9, 12, 3).to(rows)
        cleaned = fit_robust_autoencoder(
            model, rows, widths, mask, generator=generator, paper=paper
        )
        purified = purify(model, rows, widths, mask, steps=2 if paper else None)
        return cleaned.cpu(), purified.cpu()

    agree(compute, 1e-3)


def test_attacks_on_privacy(agree):
    rows, weights = rows_on("cpu", 60, 4).float(), rows_on("cpu", 2, 4, 6).float()
    releases, classes = rows @ weights, rows[:, :2].argmax(1)
    with seeded(0):
        bottom = nn.Sequential(nn.Linear(4, 6), nn.Tanh())

    def compute(device):
        known = classes.where(torch.arange(60) < 10, -1)
        return (
            KnownPairs(device=device)(releases[:, :40], rows[:40], releases[:, 40:], classes),
            KnownWeights(steps=5, device=device)(bottom, bottom(rows).detach(), (4,)),
            UnSplit(steps=6, device=device)(lambda: nn.Linear(4, 6), releases, (4,), (-3, 3)),
            LabelInference(device=device).with_features(releases, known, rows, 1.0),
            LabelInference(device=device).by_norm(releases, known),
        )

    agree(compute, 1e-2)


def test_hijacking_runs_on_the_device(agree, tmp_path):
    keys = tables(rows=60, parties=("a",))

    def compute(device):
        public = rows_on("cpu", 60, 4)
        hijack = Hijack(
            party="a", architecture=lambda: nn.Linear(4, 16), public=public, steps=2, device=device
        )
        trained(keys, tmp_path / device, device, defense="none", hooks=[lambda: hijack], **EPOCH)
        # Its critic draws from the device's own random stream, so the values must differ.
        rebuilt = hijack.reconstruct(rows_on("cpu", 5, 16))
        assert rebuilt.isfinite().all()
        assert rebuilt.std(0).min() > 0
        return list(rebuilt.shape)

    agree(compute)


def test_the_mock_refuses_what_cuda_would():
    with mock_gpu.MockGpu():
        here = torch.ones(3)
        there = here.to(mock_gpu.DEVICE)
        assert (there[here > 0] * here.sum()).device == mock_gpu.DEVICE
        for mistake in (
            lambda: here + 2 * there,
            lambda: here[there > 0],
            there.numpy,
            lambda: there.median(0),
        ):
            with pytest.raises(RuntimeError):
                mistake()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_auto_is_the_cpu_and_cuda_is_refused():
    assert choose_device("auto") == torch.device("cpu")
    with pytest.raises(InputError, match="sees no GPU"):
        choose_device("cuda")
