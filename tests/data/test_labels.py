import json

import numpy as np
import pandas as pd
import pytest

from flwr_vfl.data.labels.reading import Target, read_labels
from flwr_vfl.data.labels.splitting import TEST, TRAIN, VALIDATION
from flwr_vfl.data.labels.target_checks import class_notes
from flwr_vfl.data.options import LabelOptions
from flwr_vfl.errors import InputError


@pytest.fixture
def labels(write):
    def labels(content, target="y", **options):
        if not isinstance(content, str):
            content = "id,y\n" + "".join(f'{i:04},"{cell}"\n' for i, cell in enumerate(content))
        return read_labels(write(content, "labels.csv"), LabelOptions(target=target, **options))

    return labels


def test_rows_are_sorted_by_id_and_unlabelled_ones_counted(labels):
    found = labels("ID,age,Y\nd,4,no\nb,2,no\ne,5,\nc,3,yes\nf,6,NA\na,1,yes\n")
    assert list(found.ids) == list(found.features.ids) == ["a", "b", "c", "d"]
    assert found.target == Target("binary", ("Y",), ("no", "yes"))
    np.testing.assert_array_equal(found.values, np.array([1, 0, 1, 0], np.int64), strict=True)
    assert list(found.features.columns["age"]) == [1, 2, 3, 4]
    assert found.features.column_names == ["age"]
    assert (found.unlabelled, found.split) == (2, None)
    assert Target.from_state(json.loads(json.dumps(found.target.state()))) == found.target


@pytest.mark.parametrize(
    ("cells", "options", "kind", "classes"),
    [
        ([10, 9], {}, "binary", ("9", "10")),
        (["01", "02"], {"positive": 1}, "binary", ("02", "01")),
        (["No", "Yes"], {"positive": False}, "binary", ("Yes", "No")),
        (["1", "1", "1.0", "0", "None"], {}, "binary", ("0", "1")),
        (["Yes", "Yes", "yes ", "no"], {}, "binary", ("no", "Yes")),
        (["+", "-"], {}, "binary", ("+", "-")),
        (["None", "Mild", "Severe"], {}, "multiclass", ("Mild", "None", "Severe")),
        (list("aAbBc"), {}, "multiclass", tuple("ABabc")),
        ([1, 2, 10] * 3, {}, "multiclass", ("1", "2", "10")),
        (list(range(30)) * 5, {}, "multiclass", tuple(map(str, range(30)))),
        ([0.5, 1.5, 2.5], {"task": "multiclass"}, "multiclass", ("0.5", "1.5", "2.5")),
        ([1, 2, 10] * 3, {"task": "regression"}, "regression", ()),
        ([0.5, 1.5, 2.5] * 3, {}, "regression", ()),
        (list(range(18, 80)) * 5, {}, "regression", ()),
    ],
)
def test_the_task_and_the_classes(labels, cells, options, kind, classes):
    found = labels(cells, **options)
    assert found.target == Target(kind, ("y",), classes)
    assert found.features is None


def test_six_regression_targets(labels):
    names = tuple("abcdef")
    found = labels("id;a;b;c;d;e;f\n2;1,5;2;3;4;5;1.200\n1;0;0;0;0;0;5%\n3;1;;1;1;1;1\n", names)
    assert found.target == Target("regression", names)
    assert found.values.tolist() == [[0, 0, 0, 0, 0, 0.05], [1.5, 2, 3, 4, 5, 1200]]
    assert found.unlabelled == 1


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["a", "a"], {}, "only one class, 'a'"),
        (["", "NA"], {}, "no row has a label"),
        (["a", "b", "c"], {"task": "binary"}, "3 classes"),
        (["a", "b"], {"positive": "c"}, "Choose from 'a', 'b'"),
        (["a", "b", "c"], {"positive": "c"}, "two classes"),
        ([*range(30), "oops"], {}, "'oops' in column 'y' on line 32 is not a number"),
        ([0.5, 1.5, "inf"], {}, "not a finite number on line 4"),
        ([2, 2], {"task": "regression"}, "nothing to learn"),
        ([f"w{row}" for row in range(30)], {}, "looks like an id"),
        ("id,label\n1,a\n", {"target": "lable"}, "no target column 'lable'. Did you mean 'label'"),
        ("id,y,z\n1,1,1\n", {"target": ("y", "z"), "task": "binary"}, "only a regression"),
        ("id,y,s\n1,a,train\n2,b,later\n", {"split_column": "s"}, "'later' on line 3"),
        ("id,y,s\n1,a,test\n2,b,test\n", {"split_column": "s"}, "no row says train"),
    ],
)
def test_an_unusable_target_is_explained(labels, cells, options, message):
    with pytest.raises(InputError, match=rf"labels\.csv: .*{message}"):
        labels(cells, **options)


def test_a_split_column_is_no_feature(labels):
    found = labels("id,y,s\n3,a,Train\n2,b,val\n1,a,TEST\n4,,\n", split_column="s")
    assert found.split.tolist() == [TEST, VALIDATION, TRAIN]
    assert found.features is None


def test_rare_classes_and_imbalance_are_noted(labels):
    skewed, even = labels(["a"] * 200 + ["b"] * 2), labels(["a", "b"] * 20)
    rare, imbalance = class_notes(skewed.target, skewed.values)
    assert "'b'" in rare
    assert "99.0% of the rows are 'a'" in imbalance
    assert class_notes(even.target, even.values) == []


@pytest.mark.parametrize("kind", ["balanced", "imbalanced", "regression"])
def test_only_columns_that_give_the_target_away_are_noted(kind):
    rng = np.random.default_rng(0)
    score = np.sort(rng.normal(size=1000))
    y = {"balanced": score > 0, "imbalanced": score > 2, "regression": score}[kind]
    frame = pd.DataFrame(
        {
            "id": [f"{row:04}" for row in range(1000)],
            "y": y,
            "leak": np.exp(-score),
            "word": np.where(y, "paid", "open") if y.dtype == bool else "x",
            "helpful": score + rng.normal(size=1000),
            "email": [f"user{key}" for key in rng.permutation(1000)],
            "constant": 1,
        }
    )
    notes = read_labels(frame, LabelOptions(target="y")).notes
    named = [note.split("'")[1] for note in notes if "gives the target away" in note]
    assert named == (["leak"] if kind == "regression" else ["leak", "word"])
    quiet = LabelOptions(target="y", columns={"leak": "ignore", "word": "ignore"})
    assert not any("away" in note for note in read_labels(frame, quiet).notes)


def test_labels_in_memory():
    options = LabelOptions(target="y")
    series = pd.Series(["b", "a", None], index=[9, 7, 8], name="other")
    for source in (series, ([9, 7, 8], ["b", "a", None])):
        found = read_labels(source, options)
        assert (list(found.ids), found.values.tolist()) == (["7", "9"], [0, 1])
        assert found.target == Target("binary", ("y",), ("a", "b"))
    assert read_labels(np.array([True, False]), options).target.classes == ("False", "True")
    wide = read_labels(np.array([[1.234, 2], [3.456, 4]]), options)
    assert wide.target.columns == ("y[0]", "y[1]")
    assert wide.values.tolist() == [[1.234, 2], [3.456, 4]]
    with pytest.raises(InputError, match="does not fit"):
        read_labels(np.ones((2, 3)), LabelOptions(target=("a", "b")))


def test_a_party_column_named_like_the_target_is_an_ordinary_feature(read, fit):
    assert fit(read("id,y\na,1.5\nb,2.5\n")).feature_names == ["y"]


@pytest.mark.parametrize(
    ("cells", "setting"),
    [
        ([0] * 60 + [1] * 25 + [2] * 10 + [3] * 5, 'task = "regression"'),
        ([1013 + 37 * code**2 for code in range(25)] * 10, 'task = "multiclass"'),
        (["non-fraud", "non fraud", "fraud"] * 20, '{ "non-fraud" = "non fraud" }'),
        ([*np.linspace(1, 9, 50), *[-9999] * 9], "'placeholders'"),
        (list(range(10)) * 10, None),
        (["A", "A-", "A+", "C", "C#"] * 20, None),
    ],
)
def test_a_doubtful_reading_of_the_target_names_the_setting_that_changes_it(labels, cells, setting):
    notes = labels(cells).notes
    assert [setting in note for note in notes] == [True] * bool(setting)


def test_those_settings_change_the_reading(labels):
    merges = {"non-fraud": "non fraud"}
    merged = labels(["non-fraud", "non fraud", "fraud"] * 20, merge_labels=merges)
    assert (merged.target.classes, merged.values.sum()) == (("fraud", "non fraud"), 40)
    assert labels([*np.linspace(1, 9, 50), *[-9999] * 9], placeholders=[-9999]).unlabelled == 9
    assert labels([0] * 60 + [1] * 25 + [2] * 10, task="multiclass").notes == []
    with pytest.raises(InputError, match="'merge_labels' names 'non-fraud'"):
        labels(["a", "b"], merge_labels=merges)
