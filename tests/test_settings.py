import pytest

from flwr_vfl import Job, Party, VflError
from flwr_vfl.settings import merged, read_toml

JOB = {"labels": "labels.csv", "target": "y", "parties": {"a": "a.csv"}, "out": "model"}


def test_hyphens_and_underscores_are_the_same_key():
    job = Job.parse(JOB | {"batch-size": 7, "party": {"learning-rate": 0.5}}, "here")
    assert (job.batch_size, job.parties["a"].learning_rate) == (7, 0.5)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"defence": "none"}, "unknown key 'defence'. Did you mean 'defense'?"),
        ({"defense": "rvrf"}, "'defense' cannot be 'rvrf'. Did you mean 'rvfr'?"),
        ({"runtime": "gpu"}, "'runtime' cannot be 'gpu'. Choose from: local, ray."),
        ({"rounds": 0}, "'rounds' cannot be 0: it should be greater than 0."),
        ({"learning_rate": float("nan")}, "'learning_rate' cannot be nan"),
        ({"hooks": "mine:Hook"}, "'hooks' cannot be 'mine:Hook': it should be a list"),
        ({"model": "../up"}, "'model' cannot be '../up': use up to 64 letters"),
        ({"parties": ["a.csv"]}, "'parties' cannot be ['a.csv']: it should be a table"),
        ({"test_share": 0.9}, "validation_share and test_share must add up to less than 1."),
        ({"bottom": "cnn"}, "unknown key 'bottom'. It belongs under [party]"),
        ({"party": {"widht": 4}}, "unknown key 'party.widht'. Did you mean 'width'?"),
        ({"party": {"rounds": 4}}, "unknown key 'party.rounds'. It belongs at the top"),
        ({"parties": {"a": {"file": "a"}}}, "unknown key 'parties.a.file'. Did you mean 'data'?"),
        ({"parties": {"a": {"width": 4}}}, "the key 'parties.a.data' is missing."),
        ({"columns": {"zip": "categorical"}}, "'columns.zip' cannot be 'categorical'. Did you"),
        ({"head": {"use": "mlp", "setting": {}}}, "unknown key 'head.setting'. Did you mean"),
    ],
)
def test_a_bad_key_or_value_is_named_with_the_nearest_right_one(keys, message):
    with pytest.raises(VflError) as error:
        Job.parse(JOB | keys, "job.toml")
    assert str(error.value).startswith(f"job.toml: {message}")


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "Cannot read"), (b"a = \nb = 1", "not valid TOML.*line 1"), (b"\xff", "not UTF-8")],
)
def test_a_file_that_is_no_toml(tmp_path, content, message):
    if content:
        (tmp_path / "job.toml").write_bytes(content)
    with pytest.raises(VflError, match=message):
        read_toml(tmp_path / "job.toml")


def test_overrides_merge_table_by_table():
    base = {"a": {"b": 1, "c": 2}, "d": {"e": 3}}
    assert merged(base, {"a": {"c": 4}, "d": 5}) == {"a": {"b": 1, "c": 4}, "d": 5}


def test_a_constructor_explains_a_bad_value_as_a_file_would():
    with pytest.raises(VflError, match=r"^Party\(\): unknown key 'widht'. Did you mean 'width'"):
        Party(data="a.csv", widht=4)
    with pytest.raises(VflError, match=r"^Job\(\): 'parties.a.width' cannot be 0"):
        Job(labels="l.csv", target="y", out="m", parties={"a": {"data": "a.csv", "width": 0}})
