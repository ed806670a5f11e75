import json
from pathlib import Path

import pandas as pd
import pytest

from tests.federations import tables, write

pytestmark = pytest.mark.usefixtures("quick")
TRAIN = "train --labels labels.csv --target y --party a.csv --party b.csv --out runs/model"


def everything_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_training_shows_progress_and_ends_with_its_summary(cli, tmp_path):
    keys = tables(100, "ab")
    a, b = keys["parties"].values()
    a, b = a.rename(columns={"x0": "salary"}), b.rename(columns={"x0": "postcode"})
    keys["parties"] = {"a": a, "b": b[10:]}
    keys["labels"] = keys["labels"][:95].replace({"y": {0: "late", 1: "repaid"}})
    write(keys, tmp_path)
    ran = cli(f"{TRAIN} --defense rvfr --runtime local --seed 0 --id id --rounds 2")
    assert ran.status == 0
    assert "Round 1: validation loss" in ran.err
    assert ran.out.startswith("The model's test AUC is ")
    metrics = json.loads(Path("runs/model/metrics.json").read_text())
    assert (metrics["task"], metrics["rows"], metrics["exchanges"]) == ("binary", 95, 7)
    assert min(metrics["bytes"], metrics["seconds"]) > 0
    alone = metrics["parties"]["b"]["alone"]["auc"]
    assert any(row.startswith(f"b 85 5 {alone:.3f}") for row in ran.rows)
    assert f"all together 95 {metrics['test']['auc']:.3f}" in ran.rows
    assert "Cost: 7 exchanges" in ran.out
    assert any(row.startswith(("each 3 1 3 ", "b 3 1 3 ")) for row in ran.rows)
    words = {"server": b"repaid", "parties/a": b"salary", "parties/b": b"postcode"}
    for side, own in words.items():
        held = b"".join(filter(None, everything_in(tmp_path / "runs/model" / side).values()))
        assert [word for word in words.values() if word in held] == [own]


def test_scores_are_shown_by_who_was_present_when_many_rows_lack_a_party(cli, tmp_path):
    keys = tables(100)
    keys["parties"]["a"], keys["parties"]["b"] = (
        keys["parties"]["a"][:40],
        keys["parties"]["b"][:70],
    )
    write(keys, tmp_path)
    rows = cli(f"{TRAIN} --party c.csv --defense none --rounds 1 --seed 0").rows
    shown = rows[rows.index("parties present test rows AUC") + 2 :][:3]
    assert {row.rsplit(maxsplit=2)[0] for row in shown} == {"all", "all but a", "c"}


def test_a_job_file_runs_from_another_folder_and_flags_override_it(cli, tmp_path):
    keys = tables(60, ["a", "b.2"])
    keys["parties"]["b.2"] = keys["parties"]["b.2"].rename(columns={"id": "uid"})
    write(keys, tmp_path / "job")
    Path("job/job.toml").write_text(
        'labels = "labels.csv"\ntarget = "y"\nout = "model"\nrounds = 9\ndefense = "none"\n'
        '[parties]\na = { data = "a.csv", width = 9 }\n"b.2" = "b.2.csv"'
    )
    ran = cli("""train job/job.toml --rounds 1 --set 'parties."b.2".id=uid' --set party.width=3""")
    assert ran.status == 0
    job = json.loads(Path("job/model/job.json").read_text())
    assert (job["rounds"], job["defense"], job["parties"]["a"]["width"]) == (1, "none", 3)


def test_files_as_other_systems_users_reported_them(cli):
    rows = range(80)
    Path("labels.csv").write_text("uid,y\n" + "".join(f"{r},{r % 2}\n" for r in rows))
    Path("a.csv").write_text(
        '"uid","name","address","code"\n'
        + "".join(f'{r},"n{r}","1 Main St, Apt {r % 2}",HB.SJ.0{r % 2}\n' for r in rows)
    )
    Path("b.csv").write_text("uid,y\n" + "".join(f"{r},{r // 2 % 5}\n" for r in rows))
    ran = cli(f"{TRAIN} --id uid --rounds 2 --seed 0 --defense none")
    assert "Note: a: Column 'name' is left out" in ran.out
    metrics = json.loads(Path("runs/model/metrics.json").read_text())
    assert metrics["test"]["auc"] == 1
    assert cli("predict runs/model --party a.csv --party b.csv --out p.csv").status == 0
    assert pd.read_csv("p.csv")["id"].tolist() == list(rows)


@pytest.mark.parametrize(
    ("files", "more", "words"),
    [
        ({"b.csv": None}, "", ["b.csv", "no such file"]),
        ({"labels.csv": None}, "", ["labels.csv", "no such file"]),
        ({"labels.csv": "id,why\n1,0\n2,1"}, "", ["labels.csv", "no target column 'y'"]),
        ({"b.csv": "uid,x\n1,0\n2,1"}, "", ["b.csv", "Did you mean 'uid'", "parties.b."]),
        ({"b.csv": "id,x\n1,0\n1,1\n2,2"}, "", ["b.csv", "'1'", "lines 2 and 3"]),
        ({"labels.csv": "id,y\n1,0\n1,1\n2,1"}, "", ["labels.csv", "'1'", "lines 2 and 3"]),
        ({"b.csv": "id,x\n3,0\n4,1"}, "", ["b.csv", "no id in common with labels.csv"]),
        ({"b.csv": "id,x\n01,0\n02,1"}, "", ["b.csv", "leading zeros", "--normalize-ids"]),
        ({"b.csv": "id,x\n1,0\n2,1,5"}, "", ["b.csv", "line 3"]),
        ({"b.csv": "id\n1\n2"}, "", ["b.csv", "no column but the id"]),
        ({"labels.csv": "id,y\n1,0\n2,0"}, "", ["labels.csv", "only one class"]),
        ({"runs/model/metrics.json": "{}"}, "", ["model", "already holds a model"]),
        ({"runs/model/server/models/default/manifest.json": "{}"}, "", ["already holds a model"]),
        ({"runs/model": "notes"}, "", ["model is a file"]),
        ({"runs": "notes"}, "", ["Cannot write"]),
        ({"runs/model/notes.txt": "mine", "b.csv": ""}, "", ["b.csv", "empty"]),
        ({}, "--party other/a.csv", ["other/a.csv", "both be the party 'a'"]),
        ({}, "--defense rvrf", ["Did you mean 'rvfr'"]),
        ({}, "--set rounds", ["KEY=VALUE"]),
        ({}, "--set columns.x=category", ["labels.csv", "If it is a party's"]),
        ({}, "--set max_columns=2 --party c=wide.csv", ["wide.csv", "'max_columns'"]),
        ({}, "--threshold 0.3 --task multiclass", ["'threshold'", "binary"]),
        ({"job.toml": "defence = 'none'"}, "job.toml", ["job.toml", "Did you mean 'defense'"]),
        ({"job.toml": "rounds = "}, "job.toml", ["job.toml", "not valid TOML"]),
        ({}, "wide.csv", ["wide.csv", "write --party before it"]),
        ({"job.toml": "labels = { train = 'labels.csv' }"}, "job.toml", ["is not a path"]),
        ({}, "--set party.rotation=none --set party.rotation_width=9", ["needs a rotation"]),
    ],
)
def test_a_mistake_is_one_message_and_changes_no_file(cli, tmp_path, files, more, words):
    sound = {"labels.csv": "id,y\n1,0\n2,1", "a.csv": "id,x\n1,0\n2,1", "b.csv": "id,x\n1,5\n2,7"}
    for name, text in (sound | {"wide.csv": "id,x,z\n1,0,1\n2,1,0"} | files).items():
        if text is not None:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
    before = everything_in(tmp_path)
    ran = cli(f"{TRAIN} {more}")
    *progress, message = ran.err.splitlines()
    assert (ran.status, ran.out) == (2, "")
    assert all(line.split()[1] == "s" for line in progress)
    assert [word for word in ["Error: ", *words] if word not in message] == []
    assert everything_in(tmp_path) == before


def test_missing_flags_are_listed(cli):
    ran = cli("train --labels labels.csv --party a.csv")
    assert (ran.status, ran.err) == (2, "Error: Give --target and --out, or a job file.\n")
