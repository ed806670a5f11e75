from pathlib import Path

import pytest
from flwr.app import Context, RecordDict

from flwr_vfl import Job, Party, VflError

FILE = """
labels = "data/labels.csv"
target = "y"
out = "model"
id = "customer"
max-rows = 50

[party]
width = 8

[parties]
b = "/elsewhere/b.csv"
a = { data = "../a.csv", id = "uid", width = 4 }
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "job.toml").write_text(FILE)
    return tmp_path / "job.toml"


def test_paths_in_the_file_are_relative_to_it_and_overrides_are_not(file):
    job = Job.load(file, out="here", parties={"b": {"width": 2}})
    assert (job.labels, job.out) == (file.parent / "data/labels.csv", Path("here"))
    assert job.parties["a"].data == file.parent / "../a.csv"
    assert (job.parties["b"].data, job.parties["b"].width) == (Path("/elsewhere/b.csv"), 2)


def test_a_partys_own_keys_come_before_the_common_and_the_inherited_ones(file):
    job = Job.load(file)
    found = [(job.parties[n].id, job.parties[n].width, job.parties[n].max_rows) for n in job.names]
    assert found == [("uid", 4, 50), ("customer", 8, 50)]
    keys = {"labels": "l", "target": "y", "out": "o", "party": {"width": 8, "clip": 2}}
    party = Job.parse(keys | {"parties": {"a": Party(data="a", clip=3)}}, "").parties["a"]
    assert (party.width, party.clip) == (8, 3)


def test_only_the_epoch_schedule_rounds_its_messages_by_default(file):
    given = [
        {},
        {"schedule": "epoch"},
        {"schedule": "batch"},
        {"schedule": "batch", "wire": "int8"},
    ]
    assert [Job.load(file, **keys).wire for keys in given] == [
        "lossless",
        "int8",
        "lossless",
        "int8",
    ]


def test_the_run_config_overrides_the_job_and_is_checked_like_it(file):
    def job_of(**config):
        return Job.from_context(Context(1, 0, {}, RecordDict(), {"job": str(file)} | config), 2)

    job = job_of(rounds=3, defense="")
    assert (job.rounds, job.defense) == (3, "rvfr")
    with pytest.raises(VflError, match=r"'defense' cannot be 'non'\. Did you mean 'none'"):
        job_of(defense="non")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"parties": {"../up": {"data": "c"}}}, "cannot name a party"),
        ({"parties": {"label-holder": {"data": "c"}}}, "cannot name a party"),
        ({"parties": {"A": {"data": "c"}}}, "Two parties are named"),
        ({"trusted": "aa"}, "'trusted' names 'aa', which is no party. Did you mean 'a'"),
    ],
)
def test_names_that_cannot_work(file, keys, message):
    with pytest.raises(VflError, match=message):
        _ = Job.load(file, **keys).names
