import json

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from flwr_vfl.errors import InputError

# The first two words of each tell the classes apart.
WORDS = {
    "latin": "broken lovely parcel arrived today with the usual driver and box",
    "cyrillic": "сломан отличный заказ пришёл сегодня вечером курьер коробка снова",
    "arabic": "مكسور ممتاز وصل الطرد اليوم مع السائق في صندوق",
    "devanagari": "टूटा बढ़िया पार्सल आज शाम को डिब्बे में आया",
    "chinese": "损坏 满意 包裹 今天 晚上 已经 送到 司机 箱子",
    "thai": "เสียหาย ดีมาก พัสดุ วันนี้ มาถึง คนขับ กล่อง ตอนเย็น",
}


def notes(script="latin", count=200):
    rng, words = np.random.default_rng(0), WORDS[script].split()
    classes, space = rng.integers(0, 2, count), "" if script in ("chinese", "thai") else " "
    texts = [space.join(rng.permutation([words[c], *rng.choice(words[2:], 6)])) for c in classes]
    return pd.DataFrame({"id": range(count), "note": texts}), classes


@pytest.mark.parametrize("script", WORDS)
def test_text_in_any_script_is_recognised_and_keeps_its_meaning(fit, script):
    frame, classes = notes(script)
    table, fitted = fit(frame, np.arange(150))
    assert fitted.describe()[0][:2] == ("note", "text")
    x = fitted.transform(table)
    assert LogisticRegression().fit(x[:150], classes[:150]).score(x[150:], classes[150:]) > 0.95


def test_ids_and_names_stay_out_and_long_labels_stay_categories(fit):
    rng = np.random.default_rng(0)

    def words(letters, length):
        return pd.Series(["".join(rng.choice(list(letters), length)) for _ in range(200)])

    first, last = (words("abcdefgh", 6).str.title() for _ in range(2))
    columns = {
        "key": words("0123456789abcdef-", 32),
        "person": first + " " + last,
        "passenger": last + ", Mr. " + first + " " + first,
        "full_name": words("ابتجد", 4) + " " + words("ابتجد", 4) + " " + words("ابتجد", 4),
        "contact": words("王李张伟芳娜明华建国", 3),
        "mail": first + "@" + last + ".org",
        "answer": rng.choice(["I do not agree with this at all", "I agree with it in part"], 200),
    }
    fitted = fit(pd.DataFrame({"id": range(200), **columns}))[1]
    assert [(n, kind) for n, kind, _ in fitted.describe() if kind != "ignore"] == [
        ("answer", "category")
    ]
    forced = fit(pd.DataFrame({"id": range(200), **columns}), columns={"person": "text"})[1]
    assert forced.layout[0].is_vector


def test_a_text_has_one_vector_however_it_is_spelt_or_batched(fit, read, monkeypatch):
    frame = notes()[0]
    frame.loc[3, "note"] = None
    table, fitted = fit(frame)
    x = fitted.transform(table)
    assert x[3].tolist() == [0] * 128 + [1]
    monkeypatch.setattr("flwr_vfl.kinds.text._BATCH", 300)
    shouted = read(frame.assign(note=frame["note"].str.upper().str.replace(" ", " \n")))
    assert np.array_equal(fitted.transform(shouted), x)
    for rows in ([], [3], [5]):
        assert np.array_equal(fitted.transform(table.take(rows)), x[rows])


def test_the_model_has_no_word_and_nothing_of_other_rows(fit):
    frame = notes()[0]
    state = fit(frame, np.arange(150))[1].state()
    assert "parcel" not in json.dumps(state)
    frame.loc[150:, "note"] = "quite another thing"
    assert fit(frame, np.arange(150))[1].state() == state


def test_texts_in_another_script_and_overlong_ones_are_refused(fit, read):
    fitted = fit(notes()[0])[1]
    with pytest.raises(InputError, match="nothing that the texts of training had"):
        fitted.check(read(notes("chinese")[0]))
    with pytest.raises(InputError, match="max_cell_length"):
        read(notes()[0], max_cell_length=20)
