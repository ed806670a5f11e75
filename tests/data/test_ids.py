import pytest

from flwr_vfl.errors import InputError


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("id,v\n1,5\n1,6\n2,7\n", "duplicate id '1' on lines 2 and 3"),
        ("id,v\n1.2E+19,5\n1.2E+19,6\n", "rounded the ids"),
        ("id,v\n9.9e+17,5\n9.9e+17,6\n", "rounded the ids"),
        ("id,v\n990000199001010000,5\n990000199001010000,6\n", "rounded the ids"),
        ("id,loan_id,v\n1,a,5\n1,b,6\n", "If 'loan_id' identifies a row"),
        ("branch_id,customer_id\n1,5\n", "'branch_id' or 'customer_id'"),
        ("7,0,0,1.5\n8,0,0,2.5\n", "no header: its first row is '7', '0'"),
        ("a7,Oslo,yes\na8,Oslo,no\na9,Rome,yes\n", "no header"),
        ("id\x01v\n1\x015\n2\x016\n", r'Set separator = "\\u0001"'),
        ("0,1\n1,0\n2,1\n", "no header"),
        ("customer,2021,2022\n1,5,6\n", "no id column"),
        ("id::v\n1::5\n2::6\n", "separator '::'"),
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
