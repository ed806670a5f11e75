"""The claims of Semenov et al. (2024) that hold exactly, checked through the real protocol."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from flwr_vfl.attacks.known_weights import KnownWeights
from flwr_vfl.devices import DeviceName
from flwr_vfl.models.bottoms import mlp
from flwr_vfl.models.passes import set_learning_rate
from flwr_vfl.privacy.orthogonal import Position, rotate_equivalently
from flwr_vfl.privacy.rotation import draw_rotation
from flwr_vfl.randomness import derive_key
from simulations.privacy.bench import Bench, Figures, Images, print_table
from simulations.privacy.clients import client, one_dense, trained

_EXACT = {"precision": "float64", "wire": "lossless"}
_STEPS, _ROWS, _BATCH = 200, 400, 20
# What the epoch schedule takes in one round on that many rows.
_LOCAL_STEPS = 24
_WIDE = 20_000
_ADAM_STEPS = 2000


def run(bench: Bench) -> None:
    """Print the four checks."""
    images, rows = bench.images("mnist"), {}
    for case in itertools.product(
        ("batch", "epoch"), ("input", "cut"), ("sgd", "invariant-adam", "adam")
    ):
        name = "-".join(case)
        rows[name] = bench.mean(f"lemmas/{name}", invariance, digits(), *case, bench.device)
    print_table("Lemma 1", rows)
    rows = {
        rotation: bench.mean(
            f"lemmas/known-{rotation}", known_layer, images, rotation, bench.device
        )
        for rotation in ("none", "input")
    }
    print_table("Lemma 2, by rotation", rows)
    print_table("least squares", {"Adam": bench.mean("lemmas/least-squares", least_squares)})
    print_table("columns", {f"{_WIDE:,}": bench.mean("lemmas/wide", wide_rotation)})


def digits() -> Images:
    """Return scikit-learn's digits."""
    from sklearn.datasets import load_digits

    data = load_digits()
    return Images(data.images, data.target, 1500)


def invariance(
    images: Images, schedule: str, position: Position, optimizer: str, device: DeviceName, seed: int
) -> Figures:
    """Train ``{X, W}`` and ``{XU, UᵀW}`` for 200 steps, and compare everything that they send."""

    def plain(shape: Sequence[int], width: int) -> nn.Module:
        return mlp(shape, width, hidden=[32]).double()

    def rotated(shape: Sequence[int], width: int) -> nn.Module:
        example, key = torch.zeros(2, *shape).double(), derive_key(b"", seed)
        return rotate_equivalently(plain(shape, width), example, position, key)

    rounds = math.ceil(_STEPS / (_ROWS // _BATCH if schedule == "batch" else _LOCAL_STEPS))
    settings: Figures = {"rotation": "none", "optimizer": optimizer, "precision": "float64"}
    settings["learning_rate"] = 0.05 if optimizer == "sgd" else 0.003
    sent = []
    for bottom in (plain, rotated):
        subject = client(images, _ROWS, bottom=bottom, **settings)
        capture = trained(
            subject, rounds, seed, device, schedule=schedule, batch_size=_BATCH, **_EXACT
        )
        sent.append(capture.transcript.embeddings(torch.arange(_ROWS)))
    return {
        "difference": float((sent[0] - sent[1]).abs().max()),
        "moved": float((sent[0][-1] - sent[0][0]).abs().max()),
    }


def known_layer(images: Images, rotation: str, device: DeviceName, seed: int) -> Figures:
    """Solve for the inputs of one square dense layer whose initial weights are known."""
    width = images.pixels[0].size
    subject = client(
        images, 100, bottom=one_dense, width=width, rotation=rotation, precision="float64"
    )
    capture = trained(subject, 1, seed, device, **_EXACT)
    scorer, first = capture.own_scorer(), capture.transcript.embeddings(torch.arange(100))[0]
    truth = scorer.inputs[capture.rows].double()
    guess = KnownWeights(device=device)(subject.bottom(capture.secret), first, truth.shape[1:])
    figures = scorer.score(capture.rows, guess).figures()
    gram = float((_gram(guess) - _gram(truth)).abs().max())
    return figures | {"largest_error": float((guess - truth).abs().max()), "gram_error": gram}


def least_squares(seed: int) -> Figures:
    """Run stock Adam on one least-squares problem from ``{X, W}`` and from ``{XU, UᵀW}``."""
    rng = np.random.default_rng(seed)
    rows = torch.from_numpy(rng.normal(size=(200, 10)) * np.linspace(0.5, 3, 10))
    targets, start = (torch.from_numpy(rng.normal(size=size)) for size in (200, 10))
    rotation = draw_rotation(10, derive_key(b"", seed), dtype=torch.float64)
    paths = []
    for inputs, weights in ((rows, start.clone()), (rotation(rows), rotation(start))):
        optimizer, path = torch.optim.Adam([weights.requires_grad_()], 0.1), []
        for step in range(_ADAM_STEPS):
            # At a constant rate Adam never stops circling the optimum.
            set_learning_rate(optimizer, 1 - step / (_ADAM_STEPS))
            optimizer.zero_grad()
            path.append(inputs @ weights)
            (path[-1] - targets).square().mean().backward()
            optimizer.step()
        paths.append(torch.stack(path).detach())
    best = rows @ torch.linalg.lstsq(rows, targets).solution
    return {
        "furthest_apart": float((paths[0] - paths[1]).abs().max()),
        "from_optimum": float((paths[0][-1] - best).abs().max()),
        "rotated_from_optimum": float((paths[1][-1] - best).abs().max()),
    }


def wide_rotation(seed: int) -> Figures:
    """Rotate 256 rows of 20,000 columns in float32."""
    rows = torch.randn(256, _WIDE, generator=torch.Generator().manual_seed(seed))
    rotation = draw_rotation(_WIDE, derive_key(b"", seed))
    before, after, state = _gram(rows), _gram(rotation(rows)), rotation.state_dict().values()
    return {
        "relative_gram_error": float((after - before).abs().max() / before.abs().max()),
        "state_mb": sum(tensor.nbytes for tensor in state) / 1e6,
        "largest_tensor": max(tensor.numel() for tensor in state),
    }


def _gram(rows: Tensor) -> Tensor:
    rows = rows.flatten(1).double()
    return rows @ rows.T
