import json
import re
import tomllib

import numpy as np
import pandas as pd
import pytest

from flwr_vfl.data.labels.reading import Target, read_labels
from flwr_vfl.data.labels.splitting import TEST, TRAIN, VALIDATION, periods, split_by_date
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


@pytest.mark.parametrize("typed", ["non fraud.", "Non-Fraud", "non_fraud", "\uff4eon fraud"])
def test_another_spelling_of_a_label_makes_no_class(labels, typed):
    found = labels(["non fraud", "non fraud", typed, "fraud"], positive="fraud.")
    assert found.target == Target("binary", ("y",), ("non fraud", "fraud"))
    assert found.values.tolist() == [0, 0, 0, 1]


def test_marks_that_carry_meaning_keep_classes_apart(labels):
    classes = ["1.5 l", "15 l", "A", "A+", "A-", "E1.11", "E11.1"]
    assert list(labels(classes * 2).target.classes) == classes


@pytest.mark.parametrize("layout", ["{}万", "{} km", "{},0 m²"])
def test_a_target_with_a_unit_is_a_quantity(labels, layout):
    found = labels([layout.format(size) for size in range(600, 690, 3)] + ["0"])
    assert found.values[:, 0].tolist() == [*range(600, 690, 3), 0]


@pytest.mark.parametrize("other", ["{}亿", "{}"])
def test_a_target_in_two_units_is_refused(labels, other):
    cells = [("{}万" if size % 3 else other).format(size) for size in range(1, 60)]
    with pytest.raises(InputError, match="numbers in one unit"):
        labels(cells * 3)


def test_a_few_labels_with_a_unit_stay_classes(labels):
    assert labels(["36 months", "60 months"] * 5).target.classes == ("36 months", "60 months")


@pytest.mark.parametrize(("no", "yes"), [("no", "yes"), (0, 1), (False, True)])
@pytest.mark.parametrize("task", ["auto", "binary"])
def test_several_yes_no_targets_are_refused_with_advice_that_works(labels, no, yes, task):
    text = f"id,a,b,c\n1,{no},{no},{yes}\n2,{yes},{no},{no}\n3,{yes},{yes},{no}\n"
    with pytest.raises(InputError, match="a model for each of 'a', 'b', 'c'") as caught:
        labels(text, ("a", "b", "c"), task=task)
    advice = re.search(r"with (target = .*) and (columns = {.*})", str(caught.value))
    found = labels(text, task=task, **tomllib.loads("\n".join(advice.groups())))
    assert (found.target.kind, found.values.tolist(), found.features) == ("binary", [0, 1, 1], None)


def test_a_group_is_text_and_no_feature(labels):
    found = labels("id,y,Patient\n4,a,\n2,b,007\n1,a, 007\n3,b,7\n5,a,\n", group="patient")
    assert list(found.groups[:3]) == ["007", "007", "7"]
    assert len(set(found.groups)) == 4
    assert found.features is None
    assert labels(["a", "b"]).groups is None
    with pytest.raises(InputError, match="no group column 'patient'"):
        labels(["a", "b"], group="patient")


def test_a_part_of_the_id_can_be_the_group(labels):
    text = "who,visit,y\n" + "".join(f"p{n // 4},{n % 4},{n // 4 % 2}\n" for n in range(400))
    assert 'group = "who"' in labels(text, id=("who", "visit")).notes[-1]
    found = labels(text, id=("who", "visit"), group="who")
    assert list(found.groups) == [key.split("|")[0] for key in found.ids]
    assert found.notes == []


@pytest.mark.parametrize("is_regression", [False, True])
def test_only_a_file_with_several_rows_a_person_is_warned_of(is_regression):
    rng = np.random.default_rng(0)
    person, score = rng.integers(300, size=2400), rng.normal(size=2400)

    def warned(y, **columns):
        frame = pd.DataFrame({"id": range(2400), "y": y if is_regression else y > 0, **columns})
        notes = read_labels(frame, LabelOptions(target="y")).notes
        return [note.split("'")[1] for note in notes if "set group" in note]

    assert warned(score[person], noise=rng.integers(90, size=2400), file=person) == ["file"]
    assert warned(score, shop=person, customer_id=person) == ["customer_id"]
    assert not warned(score, patient=range(2400), rounded=(score + 0.2 * score[::-1]).round(2))


@pytest.mark.parametrize(
    ("filler", "declared"),
    [("9999-12-31", ()), ("2099-12-31", ()), ("1900-01-01", ()), ("2025-12-31", "2025-12-31")],
)
def test_rows_with_a_placeholder_for_a_date_are_training_rows(labels, filler, declared):
    days = [filler] * 30 + [f"2024-{month:02}-01" for month in range(1, 11) for _ in range(7)]
    text = "id,y,day\n" + "".join(f"{row:03},{row % 2},{day}\n" for row, day in enumerate(days))
    found = labels(text, split_column="day", placeholders=declared)
    split = split_by_date(found.real_dates, 0.1, 0.2)
    assert (split[:30] == TRAIN).all()
    assert periods(found.real_dates, split)["test"] == ["2024-08-01", "2024-10-01"]
    assert periods(found.real_dates, split)["train"][0] == "2024-01-01"
    assert f"'{filler}' in column 'day' on line 2" in found.notes[0]
