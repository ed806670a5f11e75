"""``flwr-vfl models``."""

import os
import shutil

import pytest

from flwr_vfl import predict, train
from tests.upkeep.jobs import KEYS, SETTINGS, files, interrupted, train_with

EMPTY = {"secret.safetensors", "party.log", "privacy.json"}


def test_every_side_lists_the_label_holders_name(cli, out, tmp_path):
    before, (folder,) = files(out), (out / "parties/a/models").iterdir()
    listed = [row for row in cli("models out").rows if "churn 2031" in row]
    assert [f"{folder.name[:8]} finished" in row and "kB" in row for row in listed] == [True] * 3
    assert "label holder a, b" in listed[0]
    shutil.copytree(out / "parties/a", tmp_path / "alone")
    (tmp_path / "party.toml").write_text('store = "alone"')
    assert "churn 2031" in cli("models party.toml").out
    assert files(out) == before


@pytest.mark.slow
def test_a_deleted_model_leaves_nothing_and_its_folder_can_be_used_again(cli, out, quick):
    predict(out, KEYS["parties"], matching="private")
    assert cli("models out --delete 'churn 2031'").status == 0
    assert set(map(os.path.basename, files(out))) == EMPTY
    assert "holds no model" in cli("models out").out
    assert train(**KEYS, **SETTINGS, out=out)["rows"] == 120


def test_a_name_that_two_of_a_partys_models_have_needs_an_id(cli, out):
    (folder,) = (out / "parties/a/models").iterdir()
    twin = shutil.copytree(folder, folder.with_name("f" * 32))
    assert "Name one by its id" in cli("models out/parties/a --delete 'churn 2031'").err
    assert cli("models out/parties/a --delete ffffffff").status == 0
    assert (folder.exists(), twin.exists()) == (True, False)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("models nowhere", "does not exist"),
        ("models . --clean", "is no store"),
        ("models out/job.json", "is no store"),
        ("models out --delete churn", "Did you mean 'churn 2031'?"),
        ("models out --delete ..", "has no model"),
        ("models out --delete ''", "has no model"),
    ],
)
def test_a_mistake_changes_nothing(cli, out, line, message):
    before, ran = files(out), cli(line)
    assert (ran.status, message in ran.err, files(out) == before) == (2, True, True)


def test_a_damaged_model_is_listed_and_only_deleted_by_name(cli, out):
    (folder := out / "server/models/churn 2031").joinpath("manifest.json").write_text("{")
    assert sum("damaged" in row for row in cli("models out").rows) == 1
    assert (cli("models out --clean").status, folder.exists()) == (0, True)
    assert cli("models out --delete 'churn 2031'").status == 0
    assert set(map(os.path.basename, files(out))) == EMPTY


def test_cleaning_takes_an_abandoned_training_and_leaves_a_finished_model(cli, out, quick):
    before = files(out)
    (out / "server/models/churn 2031/.checkpoint.safetensors.1a2b3c4d").write_text("a draft")
    assert (cli("models out --clean").status, files(out) == before) == (0, True)
    interrupted(stopped := out.with_name("stopped"))
    assert sum("unfinished" in row for row in cli("models stopped").rows) == 3
    assert cli("models stopped --clean").status == 0
    assert set(map(os.path.basename, files(stopped))) == EMPTY


def test_a_deployed_party_keeps_a_training_until_it_has_been_idle_for_a_day(cli, tmp_path, quick):
    interrupted(tmp_path / "holder", tmp_path / "site")
    (folder,) = (tmp_path / "site/parties/a/models").iterdir()
    assert "may go on" in cli("models site/parties/a --clean").out
    for file in folder.iterdir():
        os.utime(file, (0, file.stat().st_mtime - 25 * 3600))
    assert (cli("models site/parties/a --clean").status, folder.exists()) == (0, False)
    assert not list((tmp_path / "site/parties/a/matches").glob("*"))


@pytest.mark.slow
def test_a_running_training_is_left_alone(cli, tmp_path, quick):
    def meddle():
        for line in ("out --clean", "out/parties/a --clean", "out --delete 'churn 2031'"):
            assert "A training is writing" in cli(f"models {line}").err
        assert "unfinished" in cli("models out").out

    assert train_with(tmp_path / "out", meddle)["rows"] == 120


def test_stores_of_format_1_are_listed_and_cleaned(cli, stores, tmp_path):
    for case in ("none", "unfinished"):
        shutil.copytree(stores[1] / case, tmp_path / case)
    assert sum("default" in row and " finished" in row for row in cli("models none").rows) == 3
    assert "(unknown)" in cli("models none/parties/a").out
    for line in ("unfinished --clean", "none --delete default"):
        assert cli(f"models {line}").status == 0
    assert not list(tmp_path.glob("**/models/*/*"))
