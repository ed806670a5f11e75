import pytest

from flwr_vfl.data.mismatches import explain_mismatch

LONG = [f"99000019900{7919 * row:07d}" for row in range(1, 50)]


@pytest.fixture
def explain(read):
    def explain(*sides):
        return explain_mismatch(*(read("id,v\n" + "".join(f"{i},x\n" for i in s)) for s in sides))

    return explain


@pytest.mark.parametrize(
    ("party", "cause"),
    [
        (["7", "8"], "leading zeros,"),
        (["07 ", "08 "], "padding,"),
        (["07.0", "08.0"], "a trailing '.0',"),
        (["A1"], "letter case,"),
        (["7.0", "08"], "a trailing '.0' and leading zeros,"),
    ],
)
def test_a_mismatch_of_spelling_is_explained(explain, party, cause):
    message = explain(["07", "08", "a1"], party)
    assert f"but for {cause}" in message
    assert "normalize_ids = true" in message
    assert "--normalize-ids" in message


def test_a_partial_match_is_explained_only_if_many_more_would_match(explain):
    labels = [f"{number:04}" for number in range(2000)]
    assert "1,000 more ids" in explain(labels, map(str, range(2000)))
    assert explain(labels, ["0", *labels[1:]]) is None
    assert explain(labels, labels) is None
    assert explain(["1", "2"], ["3", "4"]) is None


@pytest.mark.parametrize(
    "spoil", [float, lambda text: int(float(text)), lambda text: text[:15] + "000"]
)
def test_ids_that_went_through_floats_are_called_rounded(explain, spoil):
    assert "but for rounding" in explain(LONG, map(spoil, LONG))
    assert "but for rounding" in explain(map(spoil, LONG), LONG)


def test_long_ids_that_merely_lie_close_are_not_called_rounded(explain):
    assert explain(LONG, [int(text) + 2 for text in LONG]) is None


@pytest.mark.parametrize(("word", "encoding"), [("客户", "gbk"), ("Київ", "cp1251")])
def test_ids_in_another_encoding_are_explained(read, word, encoding):
    text = "id,v\n" + "".join(f"{word}{row},1\n" for row in range(20))
    assert "another encoding" in explain_mismatch(read(text), read(text.encode(encoding)))


def test_the_column_that_has_the_other_sides_ids_is_named(read):
    plain = read("id,y\n" + "".join(f"{row:05d},1\n" for row in range(500, 900)))
    two = read("id,account,v\n" + "".join(f"{row},{row + 500:05d},1\n" for row in range(400)))
    assert 'set id = "account"' in explain_mismatch(plain, two)
    assert 'set id = "account"' in explain_mismatch(two, plain)


def test_a_better_id_column_is_named_though_the_wrong_one_matches_in_part(read):
    labels = read("id,y\n" + "".join(f"{row},1\n" for row in range(100, 500)))
    party = read("id,account,v\n" + "".join(f"{row},{row + 100},1\n" for row in range(400)))
    assert 'set id = "account"' in explain_mismatch(labels, party)


def test_a_feature_that_repeats_is_not_taken_for_the_id(read):
    labels = read("id,y\n" + "".join(f"{row},1\n" for row in range(400)))
    party = read("id,score\n" + "".join(f"{row + 900},{row % 390}\n" for row in range(400)))
    assert explain_mismatch(labels, party) is None


def test_a_few_ages_are_not_taken_for_ids_that_count_the_rows(read):
    party = read("id,v\n" + "".join(f"{row},x\n" for row in range(3000)))
    scored = read("id,age\n" + "".join(f"{5000 + row},{18 + row}\n" for row in range(50)))
    assert explain_mismatch(scored, party) is None
    assert explain_mismatch(read("id,v\n31,x\n"), scored) is None
