import datetime
import decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from flwr_vfl.data.options import ReadOptions
from flwr_vfl.data.sources.reading import read_table
from flwr_vfl.errors import InputError

OPTIONS = ReadOptions()


@pytest.fixture
def frame():
    return pd.DataFrame(
        {
            "id": [11, 12, 15, 19],
            "size": [1.234, 2.345, None, 100.125],
            "size.max": [3, 1, 4, 1],
            "city": pd.Categorical(["Oslo", None, "Rome", "Oslo"]),
            "member": [True, False, True, True],
            "joined": pd.to_datetime(["2020-01-31", "2021-06-01", None, "2022-02-03"]),
        }
    )


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("kind", ["frame", "index", "parquet", "parquet index", "excel"])
def test_every_format_gives_the_ids_and_features_of_the_csv(frame, read, fit, tmp_path, kind):
    expected = read(frame.to_csv(index=False))
    source = frame.set_index("id") if "index" in kind else frame
    if "parquet" in kind:
        source.to_parquet(source := tmp_path / "party.parquet")
    elif kind == "excel":
        source.to_excel(source := tmp_path / "party.xlsx", index=False, startrow=2, startcol=1)

    table = read_table(source, OPTIONS)

    assert list(table.ids) == list(expected.ids) == ["11", "12", "15", "19"]
    features = fit(expected).transform(expected)
    np.testing.assert_allclose(fit(table).transform(table), features, atol=1e-6)
    np.testing.assert_allclose(fit(expected).transform(table), features, atol=1e-6)


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (pa.array([2**63 + 1, 7], pa.uint64()), ["9223372036854775809", "7"]),
        (pa.array([decimal.Decimal(10**19 + 1), decimal.Decimal(7)]), [str(10**19 + 1), "7"]),
        (pa.array([123456789012345.0, 7.0]), ["123456789012345", "7"]),
        (pa.array([b"a", b"007"]), ["a", "007"]),
    ],
)
def test_typed_ids_are_their_digits(tmp_path, ids, expected):
    pq.write_table(pa.table({"id": ids}), tmp_path / "ids.parquet")
    assert list(read_table(tmp_path / "ids.parquet", OPTIONS).ids) == expected


def test_a_range_index_in_parquet_can_be_the_id(tmp_path):
    pd.DataFrame({"v": [1, 2]}, pd.RangeIndex(5, 7, name="id")).to_parquet(tmp_path / "a.parquet")
    assert list(read_table(tmp_path / "a.parquet", OPTIONS).ids) == ["5", "6"]


def test_ids_that_were_rounded_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"shop: .*last digits"):
        read_table(pd.DataFrame({"id": [1e19, 2e19]}), OPTIONS, name="shop")
    with pytest.raises(InputError, match="row 2 is a number of more than 15 digits"):
        read_table(workbook(tmp_path / "a.xlsx", data=[["id"], [1234567890123450000]]), OPTIONS)


def test_awkward_frame_columns(fit):
    frame = pd.DataFrame(
        {
            "id": [10**20, 10**20 + 1],
            "mixed": [1, "two"],
            "lists": [[1], [2]],
            "wait": pd.to_timedelta([1, 2], "min"),
            "day": [datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)],
            "zoned": pd.to_datetime(["2020-01-01 10:00", "2020-01-02 11:00"], utc=True),
            "count": pd.array([1, None], "Int64"),
            "nothing": None,
        }
    )
    table = read_table(frame, OPTIONS)
    assert list(table.ids) == [str(10**20), str(10**20 + 1)]
    assert "'lists' is left out" in table.notes[0]
    assert list(table.columns["wait"]) == [60, 120]
    kinds = [kind for _, kind, _ in fit(table).describe()]
    assert kinds == ["category", "number", "date", "date", "boolean", "ignore"]


def test_excel_finds_the_one_sheet_with_ids_and_asks_when_there_are_two(tmp_path):
    data = [["Customers"], [], ["ID", "v"], [1, 2], [], [2, 3]]
    table = read_table(workbook(tmp_path / "a.xlsx", notes=[["Read me"]], data=data), OPTIONS)
    assert (list(table.ids), list(table.lines)) == (["1", "2"], [4, 6])

    path = workbook(tmp_path / "b.xlsx", old=data, new=[["id", "v"], [9, 1]])
    with pytest.raises(InputError, match=r"'old', 'new'.*'sheet'"):
        read_table(path, OPTIONS)
    assert list(read_table(path, ReadOptions(sheet="NEW")).ids) == ["9"]
    with pytest.raises(InputError, match="no sheet '2024'"):
        read_table(path, ReadOptions(sheet=2024))


def test_excel_ids_keep_the_zeros_that_their_format_shows(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["id"])
    book.active.append([7])
    book.active["A2"].number_format = "000"
    book.save(tmp_path / "a.xlsx")
    assert list(read_table(tmp_path / "a.xlsx", OPTIONS).ids) == ["007"]


@pytest.mark.parametrize("ids", [[4, 5], ["4", "5"], [b"4", b"5"], [4.0, 5.0]])
def test_npz(tmp_path, ids):
    np.savez(tmp_path / "a.npz", id=ids, x=np.eye(2))
    table = read_table(tmp_path / "a.npz", OPTIONS)
    assert list(table.ids) == ["4", "5"]
    np.testing.assert_array_equal(table.array, np.eye(2))
    np.savez(tmp_path / "ids.npz", id=ids)
    assert not read_table(tmp_path / "ids.npz", OPTIONS).has_features


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.eye(2)}, "needs the arrays 'id' and 'x'"),
        ({"id": [1, 2], "features": np.eye(2)}, "has 'id', 'features'"),
        ({"id": np.array(["a", "b"], object), "x": np.eye(2)}, "Python objects"),
        ({"id": [1, 2, 3], "x": np.eye(2)}, "one id per row"),
        ({"id": [1, 1], "x": np.eye(2)}, "duplicate id '1'"),
        ({"id": [1, 2], "x": ["a", "b"]}, "not real numbers"),
        ({"id": [1], "x": np.ones((1, 1, 1, 1, 1))}, "shape"),
        ({"id": [1], "x": 3}, "shape"),
    ],
)
def test_a_wrong_npz_is_explained(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=rf"a\.npz: .*{message}"):
        read_table(tmp_path / "a.npz", OPTIONS)


@pytest.mark.parametrize("suffix", ["npz", "parquet", "xlsx"])
def test_a_file_that_is_cut_short(tmp_path, frame, suffix):
    np.savez(tmp_path / "a.npz", id=[1])
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_excel(tmp_path / "a.xlsx")
    path = tmp_path / f"a.{suffix}"
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="damaged or cut short"):
        read_table(path, OPTIONS)


def test_arrays_tensors_and_datasets():
    import torch

    values = torch.arange(6.0).reshape(3, 2).requires_grad_()
    dataset = torch.utils.data.TensorDataset(values, torch.zeros(3))
    for source in (values, values.detach().numpy(), values.tolist(), dataset):
        table = read_table(source, OPTIONS)
        assert list(table.ids) == ["0", "1", "2"]
        assert table.array.tolist() == values.tolist()
    assert list(read_table((["007", 8, "c"], values), OPTIONS).ids) == ["007", "8", "c"]
    with pytest.raises(InputError, match="shop: cannot read an object of type dict"):
        read_table({"a": 1}, OPTIONS, name="shop")


def test_take_keeps_rows_together_and_the_digest_follows_content(read):
    table = read("id,n,w\na,1,x\nb,2,y\nc,3,z\n")
    taken = table.take(np.array([2, 0]))
    assert taken.digest() == read("id;n;w\r\nc;3;z\r\na;1;x\r\n").digest()
    assert taken.place(0) == "line 4"
    others = ["id,n,w\nc,3,z\na,2,x\n", "id,n,w\nc,3,zx\na,1,\n", "id,m,w\nc,3,z\na,1,x\n"]
    assert len({taken.digest(), table.digest(), *(read(text).digest() for text in others)}) == 5
