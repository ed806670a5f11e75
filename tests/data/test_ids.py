import pytest

from flwr_vfl.data.ids import explain_mismatch
from flwr_vfl.errors import InputError


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("id,v\n1,5\n1,6\n2,7\n", "duplicate id '1' on lines 2 and 3"),
        ("id,v\n1.2E+19,5\n1.2E+19,6\n", "rounded the ids"),
        ("id,v\n1,5\n ,6\n", "id is empty on line 3"),
        ("customer_id,v\n1,5\n", "no id column 'id'. Did you mean 'customer_id'"),
        ("age;city\n1;x\n", "no id column 'id'. The columns are 'age', 'city'"),
        (",v\n0,5\n1,6\n", 'set id = ""'),
        (",customerId,v\n4,a,5\n1,b,6\n", "Did you mean 'customerId'"),
        ("Id,ID\n1,2\n", "could mean any of"),
    ],
)
def test_unusable_ids_are_refused(read, data, message):
    with pytest.raises(InputError, match=rf"party\.csv: .*{message}"):
        read(data)


@pytest.mark.parametrize("header", [",v,w", "Unnamed: 0,v,w", '"v","w"'])
def test_an_unnamed_first_column_can_be_the_id(read, header):
    table = read(f"{header}\n007,5,1\n003,6,2\n")
    assert (list(table.ids), table.column_names) == (["007", "003"], ["v", "w"])
    assert list(read(f"{header}\n0,5,1\n1,6,2\n", id="").ids) == ["0", "1"]


def test_a_composite_key_is_unambiguous_and_ignores_column_order(read):
    first = read("a,b,v\nx|y,z,1\nx,y|z,2\nx\\,y,3\n", id=("a", "b"))
    second = read("v,B,A\n1,z,x|y\n2,y|z,x\n3,y,x\\\n", id=("a", "b"))
    assert list(first.ids) == list(second.ids) == ["x\\|y|z", "x|y\\|z", "x\\\\|y"]
    assert first.column_names == ["v"]


def test_ids_are_normalised_only_on_request(read):
    data = "id,v\n007,1\nAb ,2\n12.0,3\n000,4\n"
    assert list(read(data).ids) == ["007", "Ab ", "12.0", "000"]
    table = read(data, normalize_ids=True)
    assert list(table.ids) == ["7", "ab", "12", "0"]
    assert list(table.written_ids) == ["007", "Ab ", "12.0", "000"]
    assert list(read("a,b\n01,X\n", id=("a", "b"), normalize_ids=True).ids) == ["1|x"]


def test_normalising_never_merges_two_rows(read):
    with pytest.raises(InputError, match=r"'07', '7' on lines 2 and 3.*normalize_ids"):
        read("id,v\n07,1\n7,2\n", normalize_ids=True)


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
def test_a_mismatch_of_spelling_is_explained(party, cause):
    message = explain_mismatch(["07", "08", "a1"], party)
    assert f"but for {cause}" in message
    assert "normalize_ids = true" in message
    assert "--normalize-ids" in message


def test_a_partial_match_is_explained_only_if_many_more_would_match():
    labels = [f"{number:04}" for number in range(2000)]
    assert "1,000 more ids" in explain_mismatch(labels, map(str, range(2000)))
    assert explain_mismatch(labels, ["0", *labels[1:]]) is None
    assert explain_mismatch(labels, labels) is None
    assert explain_mismatch(["1", "2"], ["3", "4"]) is None
