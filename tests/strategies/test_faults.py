"""Whatever goes wrong, a training ends as if nothing had, or stops clearly and then resumes."""

import errno
import os
from collections import Counter
from random import Random

import pandas as pd
import pytest
import torch
from torch import nn

from flwr_vfl import VflError, predict_on_grid
from flwr_vfl.errors import PartyError
from flwr_vfl.simulation.job import strategy_of
from flwr_vfl.store import storage
from tests.deployment.network import Killed, Network, damaged
from tests.federations import make_job, tables

pytestmark = pytest.mark.slow

TIMEOUT, PATIENCE, ROUNDS = 20, 100, 3
EPOCHS = {"schedule": "epoch"}
BATCHES = {"schedule": "batch", "batch_size": 16}


def bottom_with_state(shape, width):
    layers = nn.Linear(shape[0], 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, width)
    return nn.Sequential(*layers)


# For each kind of job: how many schedules, whether parties keep their memory, and its settings.
JOBS = {
    "sums": (14, False, {"defense": "none"}),
    "epochs": (16, False, {"defense": "none", **EPOCHS}),
    "early stop": (
        10,
        True,
        {"defense": "none", **EPOCHS, "early_stopping": 1, "learning_rate": 1.0},
    ),
    "batches": (14, False, {"defense": "none", "party": {"bottom": bottom_with_state}, **BATCHES}),
    "batches in memory": (10, True, {"defense": "none", **BATCHES}),
    "noise": (
        10,
        False,
        {"defense": "none", "party": {"privacy": "strict"}, "matching": "private", **EPOCHS},
    ),
    "defended": (6, False, {"defense": "rvfr"}),
}
ON_REQUEST = ("drop", "delay", "duplicate", "damage", "kill party", "kill server")
ON_REPLY = ("drop", "delay", "damage", "kill party")
ON_SAVE = ("kill", "full disk")
FAULTS_PER_SCHEDULE = {
    "request": (1, 3),
    "reply": (0, 2),
    "party saves": (0, 1),
    "server saves": (0, 1),
}


class Chaos(Network):
    """Fails at random moments, among those that the undisturbed run `calm` went through."""

    def __init__(self, job, monkeypatch, resident, seed=0, calm=None):
        super().__init__(job, monkeypatch, resident)
        random = self.random = Random(seed)
        self.moments, self.seen, self.answering = Counter(), set(), None
        self.plan = {
            (where, random.randint(1, count))
            for where, count in (calm.moments if calm else {}).items()
            for _ in range(random.randint(*FAULTS_PER_SCHEDULE[where]))
        }
        monkeypatch.setattr(os, "fsync", self.on_save)

    def draw(self, where, faults):
        self.moments[where] += 1
        if (where, self.moments[where]) not in self.plan:
            return None
        fault = self.random.choice(faults)
        self.seen.add((where, fault))
        return fault

    def wait(self):
        # Within the timeout, within the patience, or long after both.
        return self.random.uniform(0, self.random.choice([TIMEOUT, PATIENCE, 3 * PATIENCE]))

    def crash(self, node_id):
        if self.nodes[node_id].died_at is None:
            self.kill(node_id, self.wait(), same_id=self.random.random() < 0.5)

    def on_request(self, message):
        fault = self.draw("request", ON_REQUEST)
        if fault in ("delay", "duplicate", "kill server"):
            self.later(self.wait(), self.answer, message)
        if fault == "kill server":
            raise Killed
        if fault == "kill party":
            self.crash(message.metadata.dst_node_id)
        if fault in (None, "duplicate", "damage"):
            self.answer(damaged(message, self.random) if fault == "damage" else message)

    def on_reply(self, reply):
        fault = self.draw("reply", ON_REPLY)
        if fault == "delay":
            self.later(self.wait(), super().on_reply, reply)
        elif fault == "kill party":
            self.crash(self.answering)
        elif fault != "drop":
            super().on_reply(damaged(reply, self.random) if fault == "damage" else reply)

    def answer(self, message):
        self.answering = message.metadata.dst_node_id
        try:
            super().answer(message)
        except Killed:
            self.crash(self.answering)
        self.answering = None

    def on_save(self, descriptor):
        # It is called before a draft replaces its file, and again after.
        fault = self.draw("party saves" if self.answering else "server saves", ON_SAVE)
        if fault == "kill":
            raise Killed
        if fault == "full disk":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def insist(work, network, stops):
    """Repeat `work` until it ends, and check that each stop on the way was a clear one."""
    for _ in range(20):
        try:
            return work()
        except Killed:
            stop, clear = "killed", True
        except PartyError as error:
            stop, clear = error.code, any(f"party '{n}'" in str(error) for n in network.job.names)
        except VflError as error:
            stop, clear = "full disk", "No space left on device" in str(error)
        assert clear
        stops[stop] += 1
        network.sleep(TIMEOUT)
    raise AssertionError(f"The work does not resume: {stops}")


def outcome(network, keys, stops):
    """Train and predict on `network`, and return everything that must not depend on faults."""
    job = network.job
    folder = job.out / "server" / "models" / "default"

    def train():
        if not (folder / "manifest.json").exists():
            strategy = strategy_of(job)
            strategy.settings = strategy.settings.simulated(encrypts=False)
            strategy.start(network, num_rounds=ROUNDS, timeout=TIMEOUT)

    def predict():
        settings = {"timeout": TIMEOUT, "continue_without": False, "matching": job.matching}
        rows = keys["labels"].drop(columns="y")
        return predict_on_grid(network, store=job.out / "server", rows=rows, **settings)

    insist(train, network, stops)
    metrics = storage.load_json(folder / "metrics.json", "metrics")
    facts = {k: v for k, v in metrics.items() if k not in ("exchanges", "bytes", "seconds")}
    facts["weights"] = storage.load_json(folder / "manifest.json", "manifest")["weights"]
    _, tensors = storage.load(folder / "model.safetensors", "model")
    return facts, tensors, insist(predict, network, stops)


def test_80_schedules_of_faults_end_as_an_undisturbed_run(tmp_path, monkeypatch, quick):
    keys = tables(60, ("a", "b"))
    keys["parties"]["b"] = keys["parties"]["b"][7:]
    keys["labels"]["own"] = keys["parties"]["a"].pop("x3")
    seeds, seen, stops = iter(range(80)), set(), Counter()
    for kind, (count, resident, settings) in JOBS.items():
        job = make_job(keys, tmp_path / kind, patience=PATIENCE, **settings)
        calm = Chaos(job, monkeypatch, resident)
        facts, tensors, predictions = outcome(calm, keys, stops)
        for _, seed in zip(range(count), seeds, strict=False):
            print(f"{kind}, seed {seed}")
            disturbed = job.model_copy(update={"out": tmp_path / str(seed)})
            with pytest.MonkeyPatch.context() as patch:
                network = Chaos(disturbed, patch, resident, seed, calm)
                found = outcome(network, keys, stops)
            assert network.seen
            seen |= network.seen
            assert found[0] == facts
            torch.testing.assert_close(found[1], tensors, rtol=0, atol=0, equal_nan=True)
            pd.testing.assert_frame_equal(found[2], predictions, check_exact=True)
    assert next(seeds, None) is None
    assert len(seen) == len(ON_REQUEST) + len(ON_REPLY) + 2 * len(ON_SAVE)
    assert {"killed", "unreachable", "full disk", "BAD_DATA"} <= set(stops)
