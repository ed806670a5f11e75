"""Lemma 1 through the real strategy and party, and the rotation's secrecy."""

import numpy as np
import pytest
import torch

from flwr_vfl import predict, train
from flwr_vfl.simulation.job import strategy_of
from flwr_vfl.store import storage
from simulations.privacy.lemmas import digits, invariance, least_squares
from tests.federations import grid_of, make_job, party_weights, record, tables


@pytest.mark.parametrize("optimizer", ["sgd", "invariant-adam"])
@pytest.mark.parametrize("position", ["input", "cut"])
@pytest.mark.parametrize("schedule", ["batch", "epoch"])
@pytest.mark.slow
def test_the_rotated_pair_sends_what_the_plain_one_sends(schedule, position, optimizer):
    figures = invariance(digits(), schedule, position, optimizer, "cpu", seed=0)
    assert figures["difference"] <= 1e-10
    assert figures["moved"] > 0.1


@pytest.mark.parametrize(("schedule", "position"), [("batch", "input"), ("epoch", "cut")])
@pytest.mark.slow
def test_stock_adam_is_not_invariant(schedule, position):
    assert invariance(digits(), schedule, position, "adam", "cpu", seed=0)["difference"] > 1e-2


@pytest.mark.slow
def test_stock_adam_reaches_the_same_optimum_by_another_path():
    figures = least_squares(seed=0)
    assert figures["furthest_apart"] > 0.1
    assert max(figures["from_optimum"], figures["rotated_from_optimum"]) < 1e-6


def traces(out, name):
    """Return a party's secret and pieces of its rotations, in the spellings they could leak in."""
    secret = storage.load(out / "parties" / name / "secret.safetensors", "secret")[0]["secret"]
    found = [secret.encode(), bytes.fromhex(secret)]
    matrices = [v for k, v in party_weights(out, name).items() if k.endswith("rotation.matrix")]
    assert len(matrices) == 2
    for matrix in matrices:
        for pair in (matrix[0, :2].numpy(), matrix[:2, 0].numpy()):
            found += [
                pair.tobytes(),
                pair.astype(np.float64).tobytes(),
                f"{pair[0]:.9f}"[:9].encode(),
            ]
    return found


@pytest.mark.usefixtures("quick")
def test_the_rotation_is_in_no_message_no_log_and_not_with_the_server(tmp_path, caplog):
    settings = {"defense": "none", "wire": "lossless", "party": {"rotation": "both"}}
    job = make_job(tables(parties="a"), tmp_path, **settings)
    grid = grid_of(job, resident=False)
    crossed = record(grid)
    with caplog.at_level("DEBUG", "flwr"):
        strategy_of(job).start(grid, num_rounds=2)
    public = [caplog.text.encode(), (tmp_path / "parties/a/party.log").read_bytes()]
    public += [path.read_bytes() for path in (tmp_path / "server").rglob("*") if path.is_file()]
    for message in crossed:
        public.append(str(message.content.config_records).encode())
        public += [a.data for r in message.content.array_records.values() for a in r.values()]
    private = b"".join(p.read_bytes() for p in (tmp_path / "parties").rglob("*.safetensors"))
    secrets = traces(tmp_path, "a")
    assert sum(secret in private for secret in secrets) >= 3
    assert not [secret for secret in secrets if secret in b"".join(public)]


@pytest.mark.usefixtures("quick")
@pytest.mark.slow
def test_the_rotation_comes_from_the_party_and_survives_restarts(tmp_path):
    keys, key = tables(parties="ab"), "1.rotation.matrix"
    job = make_job(keys, tmp_path / "restarted", defense="none", schedule="epoch")
    strategy_of(job).start(grid_of(job, resident=False), num_rounds=2)
    for folder, seed in (("resident", 0), ("unseeded", None)):
        train(**keys, out=tmp_path / folder, defense="none", rounds=2, seed=seed, schedule="epoch")
    restarted, resident, unseeded = (
        party_weights(tmp_path / folder, "a") for folder in ("restarted", "resident", "unseeded")
    )
    assert all(torch.equal(resident[name], restarted[name]) for name in resident)
    assert not torch.allclose(resident[key], unseeded[key])
    assert not torch.allclose(resident[key], party_weights(tmp_path / "resident", "b")[key])
    assert len(predict(tmp_path / "unseeded", keys["parties"])) == 300
