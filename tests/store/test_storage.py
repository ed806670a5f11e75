import errno
import json
import os
import signal
import stat
import subprocess
import sys

import pytest
import torch

from flwr_vfl import VflError
from flwr_vfl.clients.store import Store
from flwr_vfl.store import storage

KILLED_WHILE_SAVING = """
import os, signal, sys, pathlib, torch
from flwr_vfl.store import storage
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
storage.save(pathlib.Path(sys.argv[1]), "state", {"step": 2}, {"w": torch.zeros(1000)})
"""


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "store" / "state.safetensors"
    storage.save(path, "state", {"step": 1}, {"w": torch.ones(3)})
    return path


def assert_first_state(path):
    fields, tensors = storage.load(path, "state")
    assert (fields, tensors["w"].tolist()) == ({"step": 1}, [1, 1, 1])


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_full_disk_leaves_the_previous_state_and_no_draft(saved, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(VflError, match=r"state\.safetensors: No space left on device"):
        storage.save(saved, "state", {"step": 2})
    assert_first_state(saved)
    assert list(saved.parent.iterdir()) == [saved]


def test_a_write_that_breaks_off_leaves_the_previous_state(saved):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        with pytest.raises(VflError, match="File too large"):
            storage.save(saved, "state", {"step": 2}, {"w": torch.zeros(10_000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert_first_state(saved)


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_the_previous_state(saved):
    process = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, saved], check=False)
    assert process.returncode == -signal.SIGKILL
    (draft,) = set(saved.parent.iterdir()) - {saved}
    assert mode(draft) == 0o600
    assert_first_state(saved)
    storage.save(saved, "state", {"step": 3})
    assert storage.load(saved, "state")[0] == {"step": 3}


@pytest.mark.parametrize(("umask", "shared"), [(0o022, 0o644), (0o077, 0o600)])
def test_state_is_private_and_documents_follow_the_umask(tmp_path, umask, shared):
    before = os.umask(umask)
    try:
        storage.keep_secret(tmp_path / "secret.safetensors", b"secret")
        storage.save_json(tmp_path / "metrics.json", "metrics", {})
    finally:
        os.umask(before)
    assert mode(tmp_path / "secret.safetensors") == 0o600
    assert mode(tmp_path / "metrics.json") == shared


def test_the_first_secret_stays(tmp_path):
    assert [storage.keep_secret(tmp_path / "secret.safetensors", s) for s in (b"one", b"two")] == [
        b"one",
        b"one",
    ]


def test_only_a_file_is_ever_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(VflError, match="a folder or a device"):
            storage.write_bytes(path, b"text")
    assert (tmp_path / "pipe").is_fifo()


def test_a_cut_file_is_called_damaged(saved):
    whole = saved.read_bytes()
    for length in range(len(whole)):
        saved.write_bytes(whole[:length])
        with pytest.raises(VflError, match="is damaged"):
            storage.load(saved, "state")


def test_another_kind_of_file_and_a_missing_one_are_named(saved):
    with pytest.raises(VflError, match="is not a flwr_vfl checkpoint file"):
        storage.load(saved, "checkpoint")
    with pytest.raises(VflError, match=r"other\.json is missing"):
        storage.load_json(saved.with_name("other.json"), "metrics")


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    path = tmp_path / "manifest.json"
    path.write_text(json.dumps({"kind": "manifest", "format_version": storage.FORMAT_VERSION + 1}))
    with pytest.raises(VflError, match="Upgrade flwr_vfl"):
        storage.load_json(path, "manifest")


def test_tied_weights_are_saved(tmp_path):
    weight = torch.arange(4.0).view(2, 2)
    storage.save(tmp_path / "tied", "state", {}, {"a": weight, "b": weight.T})
    assert storage.load(tmp_path / "tied", "state")[1]["b"].tolist() == [[0, 2], [1, 3]]


@pytest.mark.slow
def test_a_killed_process_leaves_no_lock_held(tmp_path):
    script = "with storage.locked(pathlib.Path(sys.argv[1])): os.fsync(0)"
    script = KILLED_WHILE_SAVING.rstrip().rpartition("\n")[0] + "\n" + script
    process = subprocess.run([sys.executable, "-c", script, tmp_path / "lock"], check=False)
    assert process.returncode == -signal.SIGKILL
    with storage.locked(tmp_path / "lock", "held"), pytest.raises(VflError, match="held"):
        storage.locked(tmp_path / "lock", "held").__enter__()


@pytest.mark.parametrize(
    ("file", "count"),
    [
        ("released", lambda store: store.count_version("v", 3)),
        ("released_bits", lambda store: store.count_bits("v", 3)),
        ("asked_today", lambda store: store.count_today("q", 1, 3)),
    ],
)
def test_the_advice_for_a_damaged_count_works(tmp_path, file, count):
    count(store := Store(tmp_path))
    (path := getattr(store.files, file)).write_text("torn")
    with pytest.raises(VflError, match=r"[Dd]elete it") as caught:
        count(store)
    assert "train again" not in str(caught.value)
    path.unlink()
    count(store)
