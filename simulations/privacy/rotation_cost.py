"""What the rotation costs: a default model's score, and memory on a very wide table."""

import tempfile
from statistics import mean

import torch

from flwr_vfl import train
from flwr_vfl.devices import choose_device
from flwr_vfl.privacy.rotation import draw_rotation
from simulations.privacy.bench import Bench, Figures

_WIDE = 20_000


def rotation_cost(bench: Bench) -> Figures:
    """Train the default model on a federation with and without the rotation."""

    def measure(rotation: str, seed: int) -> Figures:
        with tempfile.TemporaryDirectory() as out:
            settings = {"seed": seed, "device": bench.device, "party": {"rotation": rotation}}
            return dict(train(**bench.federation, out=out, **settings)["test"])

    means = {}
    for rotation in ("none", "auto"):
        runs = [
            bench.cell(f"rotation-cost/{bench.name}-{rotation}-{seed}", measure, rotation, seed)
            for seed in range(bench.seeds)
        ]
        means[rotation] = mean(run.get("auc", run["accuracy"]) for run in runs)
    return means | {"cost": means["none"] - means["auto"]}


def wide_rotation(bench: Bench) -> Figures:
    """Rotate 256 rows of 20,000 columns in float32."""
    rows = torch.randn(256, _WIDE, generator=torch.Generator().manual_seed(0))
    rows = rows.to(choose_device(bench.device))
    rotation = draw_rotation(_WIDE, bytes(32))
    before, after = (x.double() @ x.double().T for x in (rows, rotation(rows)))
    state = rotation.state_dict().values()
    return {
        "relative_gram_error": float((after - before).abs().max() / before.abs().max()),
        "state_mb": sum(tensor.nbytes for tensor in state) / 1e6,
        "largest_tensor": max(tensor.numel() for tensor in state),
    }
