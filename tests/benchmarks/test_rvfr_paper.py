import json

import numpy as np
import pytest

from flwr_vfl import VflError
from simulations.rvfr_paper import __main__ as command
from simulations.rvfr_paper import presets, trial
from simulations.rvfr_paper.nus_wide import CLASSES, FEATURES, load_nus_wide
from simulations.rvfr_paper.paper import METHODS, RECIPES, SETTINGS
from simulations.rvfr_paper.samples import Samples

ROWS = 100


@pytest.fixture
def nus(tmp_path):
    """A folder laid out as NUS-WIDE's archives. Row 0 has no class, and row 1 has two."""
    rng, root = np.random.default_rng(0), tmp_path / "nus"
    labels = np.eye(5, dtype=int)[np.arange(ROWS) % 5]
    labels[0], labels[1, 3] = 0, 1

    def write(path, values, separator):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        lines = (separator.join(map(str, row)) + f"{separator}\r\n" for row in values.tolist())
        (root / path).write_text("".join(lines))

    for part in ("Train", "Test"):
        for name, column in zip(CLASSES, labels.T, strict=True):
            write(f"Groundtruth/TrainTestLabels/Labels_{name}_{part}.txt", column[:, None], "")
        for name, columns in list(FEATURES.items())[:-1]:
            values = rng.integers(3, size=(ROWS, columns)) + 3.0 * labels[:, np.arange(columns) % 5]
            values[:, 0] = columns
            write(f"Low_Level_Features/{part}_{name}.dat", values, " ")
        tags = labels[:, np.arange(1000) % 5]
        tags[:, -1] = np.arange(ROWS) % 7 == 0
        write(f"NUS_WID_Tags/{part}_Tags1k.dat", tags, "\t")
    return root


def test_nus_wide_is_read_and_cut_as_in_the_paper(nus):
    train, test = load_nus_wide(nus)
    assert train.values.shape == test.values.shape == (ROWS - 2, 1634)
    assert train.classes[:4].tolist() == ["animal", "water", "person", "buildings"]
    parts = [values for _, values in train.parties(SETTINGS["nus4"].sizes).values()]
    assert [part.shape[1] for part in parts] == [225, 409, 500, 500]
    assert (parts[0][0, 0], parts[1][0, 0]) == (225, 64)
    _, carry = train.triggered(np.zeros(ROWS - 2, bool))
    assert (np.flatnonzero(carry) + 2).tolist() == list(range(7, ROWS, 7))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "no Test_Tags1k.dat"),
        (lambda path: path.write_bytes(path.read_bytes()[:-900]), "100 full rows of 1,000"),
        (lambda path: path.write_text("<html>"), "not a table of numbers"),
    ],
)
def test_a_damaged_nus_wide_file_is_named(nus, damage, message):
    damage(nus / "NUS_WID_Tags" / "Test_Tags1k.dat")
    with pytest.raises(VflError, match=message):
        load_nus_wide(nus)


def test_the_trigger_is_a_white_corner_of_the_last_strip_on_as_many_rows_as_in_the_paper():
    images = Samples(np.zeros((300, 32, 32, 3), np.uint8), np.array(["truck", "cat"] * 150))
    cell = trial.Cell("cifar3", "rvfr", "backdoor", 0)
    keys = trial._job_keys(images, cell, presets.PRESETS["full"])
    first, second, last = (party["data"][1] for party in keys["parties"].values())

    assert [strip.shape[1] for strip in (first, second, last)] == [9, 10, 13]
    painted = last.any((1, 2, 3))
    assert not first.any()
    assert last.sum() == last[:, -4:, -6:].sum() == 100 * 4 * 6 * 3 * 255
    assert keys["parties"]["G3"]["hooks"][0].carriers == images.ids[painted].tolist()
    assert set(map(tuple, keys["labels"][painted][["label", "split"]].values)) == {("cat", "train")}


def test_the_full_preset_trains_as_table_1_says_and_ours_keep_their_defaults():
    full = presets.PRESETS["full"]
    keys = full.job_keys(RECIPES["nus"], "laplace")
    assert (keys["schedule"], keys["batch_size"], keys["rounds"]) == ("batch", 64, 200)
    for side in (keys, keys["party"]):
        assert (side["optimizer"], side["learning_rate"]) == ("sgd", 0.01)
    assert keys["hooks"] == [{"use": "laplace", "settings": {"variance": 0.05 / 64**2}}]
    assert set(full.job_keys(RECIPES["cifar"], "rvfr")) == {"defense", "schedule", "party"}


@pytest.mark.slow
def test_the_command_reports_and_goes_on_where_it_stopped(nus, tmp_path, monkeypatch, quick):
    monkeypatch.setitem(presets.PRESETS, "quick", presets.Preset(50, 40, 4, "adam", 2e-3, (0,)))
    images = np.random.default_rng(0).integers(255, size=(50, 32, 32, 3), dtype=np.uint8)
    arrays = {"x": images, "y": np.arange(50) % 5 + 5}
    parts = {f"{key}_{part}": value for key, value in arrays.items() for part in ("train", "test")}
    np.savez(tmp_path / "cifar10.npz", **parts)
    out = tmp_path / "out" / "quick"

    def run(arguments):
        command.main([*arguments.split(), "--out", str(out.parent), "--device", "cpu"])
        return {path.stem: path.stat().st_mtime_ns for path in (out / "results").iterdir()}

    first = run(f"--nus {nus} --only nus2 --methods vanilla")
    run(f"--cifar {tmp_path} --only cifar2 --methods none --runs clean")
    last = run(f"--nus {nus} --only nus2 --methods vanilla sparsify --runs clean")

    assert set(first) == {"nus2-vanilla-clean-0", "nus2-vanilla-backdoor-0"}
    assert first.items() < last.items()
    assert len(last) == 4
    result = json.loads((out / "results" / "nus2-vanilla-clean-0.json").read_text())
    assert (result["accuracy"], result["train_rows"], result["epochs"]) == (1, 50, 4)
    tables = (out / "tables.md").read_text()
    assert "| NUS-WIDE, 2 parties | 100.0 (87.4) |" in tables
    assert METHODS["none"] in tables
    assert sorted(path.name for path in out.glob("*.png")) == ["figure-2.png", "figure-3.png"]


def test_an_empty_cifar_folder_is_refused_and_nothing_is_fetched(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(["--cifar", str(tmp_path), "--out", str(tmp_path / "out")])
    assert "add --download" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
