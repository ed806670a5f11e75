"""A folder ends with one whole model, whoever else writes to it and whenever a process dies."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from flwr_vfl import Hook, VflError, predict, train
from flwr_vfl.clients.store import Store
from flwr_vfl.protocol.refusals import RefusedError
from flwr_vfl.simulation.job import strategy_of
from flwr_vfl.store import storage
from tests.deployment.network import Killed
from tests.federations import grid_of, make_job, tables

KEYS = tables(40, "a") | {"seed": 0, "rounds": 1, "defense": "none"}
KEYS["parties"]["a"]["same"] = 1


def test_a_second_training_into_a_folder_is_refused_and_harms_nothing(tmp_path, quick):
    refusals = []

    class Rival(Hook):
        def fit(self, embeddings, context):
            job = make_job(KEYS, tmp_path)
            for start in (
                lambda: train(**KEYS, out=tmp_path),
                lambda: strategy_of(job).start(grid_of(job)),
            ):
                with pytest.raises(VflError, match="Another training is writing") as caught:
                    start()
                refusals.append(caught.value)

    train(**KEYS, out=tmp_path, hooks=[Rival])
    assert len(refusals) == 2
    assert len(predict(tmp_path, KEYS["parties"], hooks=[Rival])) == 40


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.slow
def test_a_kill_between_any_two_writes_is_made_good_by_a_rerun(tmp_path, monkeypatch, quick, after):
    def outcome(out):
        metrics = json.loads((out / "metrics.json").read_text())
        assert (out / "job.json").exists()
        assert not list(out.rglob("checkpoint*"))
        return (
            metrics["test"],
            metrics["notes"],
            predict(out, KEYS["parties"])["probability"].tolist(),
        )

    train(**KEYS, out=tmp_path / "calm")
    expected, write = outcome(tmp_path / "calm"), storage.write_bytes
    for moment in itertools.count():
        writes, out = itertools.count(), tmp_path / str(moment)

        def dying(path, content, *, private=True, moment=moment, writes=writes):
            is_last = next(writes) == moment
            if after or not is_last:
                write(path, content, private=private)
            if is_last:
                raise Killed(path.name)

        with monkeypatch.context() as patch:
            patch.setattr(storage, "write_bytes", dying)
            # A killed process cleans nothing up.
            patch.setattr("flwr_vfl.simulation.training.shutil.rmtree", lambda *_, **__: None)
            try:
                train(**KEYS, out=out)
                break
            except Killed:
                pass
        train(**KEYS, out=out)
        assert outcome(out) == expected
    assert moment > 15


def test_every_file_that_predictions_depend_on_is_verified(tmp_path, quick):
    train(**KEYS | {"defense": "rvfr"}, out=tmp_path)
    files = [*tmp_path.rglob("model.safetensors"), tmp_path / "parties/a/secret.safetensors"]
    edits = {file: file.read_bytes()[:-4096] + bytes(4096) for file in files[:2]}
    secret = storage.load(files[2], "secret")[0]["secret"].encode()
    edits[files[2]] = files[2].read_bytes().replace(secret, secret[::-1])
    (manifest,) = tmp_path.rglob("manifest.json")
    edits[manifest] = manifest.read_bytes().replace(b'"threshold": 0.5', b'"threshold": 0.9')
    for file, damaged in edits.items():
        whole = file.read_bytes()
        file.write_bytes(damaged)
        with pytest.raises(VflError, match=f"{file.name} is damaged"):
            predict(tmp_path, KEYS["parties"])
        file.write_bytes(whole)


def at_once(work, count=8):
    barrier = threading.Barrier(count)

    def run(number):
        barrier.wait()
        return work(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def test_a_store_gets_one_secret_however_many_ask_at_once(tmp_path):
    assert len(set(at_once(lambda _: Store(tmp_path).secret))) == 1


def test_simultaneous_releases_do_not_exceed_the_ledgers_limit(tmp_path):
    def release(number):
        try:
            Store(tmp_path).count_version(str(number), limit=3)
        except RefusedError:
            return False
        return True

    assert sum(at_once(release)) == 3


@pytest.mark.parametrize("allocate", [np.empty, torch.empty], ids=["numpy", "torch"])
def test_running_out_of_memory_gets_advice(tmp_path, allocate):
    class Greedy(Hook):
        def fit(self, embeddings, context):
            allocate(2**58)

    with pytest.raises(VflError, match=r"Out of memory.*fewer rows"):
        train(**KEYS, out=tmp_path, hooks=[Greedy])
