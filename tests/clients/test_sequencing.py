"""Every message finds a new party object, as in a deployment, so all memory is in the store."""

import os
import shutil

import pytest
import torch

from flwr_vfl.protocol.refusals import Refusal
from tests.deployment.caller import MODEL, Caller


@pytest.fixture
def party(tmp_path, quick):
    party = Caller(tmp_path)
    party.first = party.started()
    return party


def test_a_repeated_step_is_applied_once(party):
    once, again = party.step(), party.step()
    assert not torch.equal(once.embeddings, party.first.embeddings)
    assert torch.equal(once.embeddings, again.embeddings)


def test_a_late_request_is_refused_and_changes_nothing(party):
    party.step(0)
    second = party.step(1)
    assert party.step(0, gradient=-torch.ones(12, 16)) is Refusal.LATE
    assert party.start() is Refusal.LATE
    assert torch.equal(party.step(1).embeddings, second.embeddings)


def test_a_new_attempt_rolls_back_and_outranks_the_old_one(party):
    first = party.step(0)
    party.step(1, keep=[0])
    assert torch.equal(party.step(0, attempt=1).embeddings, first.embeddings)
    assert party.step(1, number=50) is Refusal.LATE


def test_only_the_versions_that_may_be_needed_stay(party):
    folder = party.store.files.model(MODEL).folder
    (folder / ".version-1.safetensors.left-by-a-kill").touch()
    for version in range(4):
        party.step(version, keep=[1])
    assert sorted(p.stem for p in folder.glob("*version*")) == [f"version-{v}" for v in (1, 3, 4)]
    assert party.step(2, attempt=1) is Refusal.LOST_STATE


def test_finishing_returns_to_the_chosen_version_and_can_be_repeated(party):
    best = party.step(0)
    party.step(1)
    final = party.finish(1)
    assert torch.equal(final.embeddings[:12], best.embeddings)
    assert torch.equal(party.finish(1, attempt=1).embeddings, final.embeddings)
    files = {path.stem for path in party.store.files.model(MODEL).folder.iterdir()}
    assert files == {"model", "reference", "tags", "turn"}


def test_a_finished_model_never_changes(party):
    party.step(0)
    party.finish(1)
    assert party.step(1, attempt=1) is Refusal.FINISHED
    assert party.start(attempt=2) is Refusal.FINISHED
    assert party.finish(0, attempt=3) is Refusal.FINISHED


def test_a_changed_file_is_refused_until_its_content_is_back(party):
    original = party.data.read_text()
    party.data.write_text(original.replace("00029", "00030"))
    os.utime(party.data, (1, 1))
    assert party.step() is party.finish() is Refusal.DATA_CHANGED
    assert str(party.data) in party.last_refusal()
    party.data.unlink()
    assert party.step(attempt=1) is Refusal.DATA_CHANGED
    party.data.write_text(original)
    assert party.step(attempt=1).width == 16


def test_another_model_or_job_or_party_is_refused(party):
    assert party.step(model="d" * 32) is Refusal.UNKNOWN_MODEL
    assert party.step(manifest="d" * 64) is Refusal.OTHER_MODEL
    assert party.step(party="shop") is Refusal.OTHER_MODEL
    shutil.copytree(party.store.files.model(MODEL).folder, party.store.files.model("d" * 32).folder)
    assert party.step(model="d" * 32) is Refusal.OTHER_MODEL


def test_a_damaged_version_is_named_in_the_partys_own_log(party):
    (party.store.files.model(MODEL).folder / "version-0.safetensors").write_bytes(b"cut")
    assert party.step() is Refusal.BAD_DATA
    assert "version-0.safetensors is damaged" in party.last_refusal()


@pytest.mark.parametrize(
    "fields",
    [
        {"gradient": torch.ones(11, 16)},
        {"gradient": torch.ones(12, 17)},
        {"gradient": torch.ones(12, 16, dtype=torch.int32)},
        {"gradient": torch.full((12, 16), torch.nan)},
        {"gradient": [[1.0] * 16] * 12},
        {"batch": torch.zeros(1, dtype=torch.int32)},
        {"rate": 1000},
        {"keep": list(range(100))},
        {"number": -1},
        {"noise": 0},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_malformed_step_is_refused_and_the_right_one_still_works(party, fields):
    assert party.step(**fields) is Refusal.MALFORMED
    assert party.step().embeddings.isfinite().all()
