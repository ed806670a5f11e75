import csv
import gzip
import io
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from flwr_vfl.data import cells
from flwr_vfl.data.options import ReadOptions
from flwr_vfl.data.sources import records
from flwr_vfl.data.sources.reading import read_table
from flwr_vfl.errors import InputError

CLEAN = "id,age,city\n007,31,Köln\nNA,45,Oslo\n12345678901234567890,52,Rome\n"
ORDINARY = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", "  "),
    "declared separator": "sep=~\n" + CLEAN.replace(",", "~"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "titles": "Customers, by city\nExported 2024-01-31\n\n" + CLEAN,
    "title that names the id": "ID,4711\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,\n  \n"),
    "comments": "# exported\n" + CLEAN + "# end\n",
    "padded": CLEAN.replace(",", " , "),
    "padded quotes": CLEAN.replace(",", ", ").replace("Oslo", '"Oslo"'),
    "quoted": '"' + CLEAN.rstrip().replace(",", '","').replace("\n", '"\n"') + '"',
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": CLEAN.replace("\n", ",\n").replace("city,", "city"),
    "upper-case id": CLEAN.replace("id", "ID"),
    "repeated header": CLEAN.replace("NA,", "id,age,city\nNA,"),
    "row numbers": ",id,age,city\n0,007,31,Köln\n1,NA,45,Oslo\n2,12345678901234567890,52,Rome\n",
}


def content(table):
    columns = {
        name: [cell.strip() for cell in cells.as_text(column).to_pylist()]
        for name, column in table.columns.items()
    }
    return list(table.ids), columns


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_file_reads_like_a_clean_one(read, name):
    assert content(read(ORDINARY[name])) == (
        ["007", "NA", "12345678901234567890"],
        {"age": ["31", "45", "52"], "city": ["Köln", "Oslo", "Rome"]},
    )


WORDS = st.text(" ,;|\t\"\n'aé€#", max_size=8).map(lambda text: f"w{text}w")


@settings(
    derandomize=True,
    max_examples=150,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(
    rows=st.lists(st.tuples(WORDS, st.integers(-999, 999), WORDS), min_size=1, max_size=12),
    separator=st.sampled_from(",;\t|"),
    newline=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    title=st.sampled_from(["", "Report\n\n"]),
    packed=st.booleans(),
    block=st.sampled_from([1, 40, 10_000]),
)
def test_any_dialect_reads_back_the_same_with_its_lines(
    read, rows, separator, newline, quoting, encoding, title, packed, block
):
    text = io.StringIO()
    text.write(title)
    writer = csv.writer(text, delimiter=separator, lineterminator=newline, quoting=quoting)
    writer.writerow(["id", "count", "word"])
    ids, lines = [f"{row[0]}{position}" for position, row in enumerate(rows)], []
    for key, (_, count, word) in zip(ids, rows, strict=True):
        lines.append(text.getvalue().count("\n") + 1)
        writer.writerow([key, count, word])
    data = text.getvalue().encode(encoding)

    with mock.patch.object(records, "BLOCK_BYTES", block):
        table = read(gzip.compress(data) if packed else data)

    expected = {"count": [str(row[1]) for row in rows], "word": [row[2] for row in rows]}
    assert content(table) == (ids, expected)
    assert list(table.lines) == lines


def test_a_quoted_header_and_a_quoted_comma(read):
    table = read('"uid","name"\n1,"1 Main St, Apt 2"\n2,HB.SJ.02\n', id="uid")
    assert content(table) == (["1", "2"], {"name": ["1 Main St, Apt 2", "HB.SJ.02"]})


def test_a_word_in_a_late_block_keeps_the_earlier_numbers(read, monkeypatch):
    monkeypatch.setattr(records, "BLOCK_BYTES", 8)
    assert content(read("id,v\na,1.5\nb,\nc,-2\nd,word\n"))[1] == {"v": ["1.5", "", "-2", "word"]}


def test_numbers_take_eight_bytes_a_cell(read):
    column = read("id,v\na,1.5\nb,NA\nc, 2e3 \n").columns["v"]
    np.testing.assert_array_equal(column, np.array([1.5, np.nan, 2000.0]), strict=True)


def test_a_file_of_ids_alone(read):
    table = read("id\n3\n\na b\n")
    assert list(table.ids) == ["3", "a b"]
    assert not table.has_features


def test_a_total_row_is_left_out_but_a_company_called_total_is_not(read):
    table = read("id,v\n1,2\n2,3\nTotal,5\n")
    assert list(table.ids) == ["1", "2"]
    assert "line 4" in table.notes[0]
    assert list(read("id,v\nShell,2\nTotal,5\n").ids) == ["Shell", "Total"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize(
    "words",
    ["Köln Straße Zürich", "Besançon cœur Noël", "MÜLLER ÉCOLE ÅS", "5€ £12 20°", "#N/A (5) <=50K"],
)
def test_the_encoding_of_ordinary_cells_is_detected(read, encoding, words):
    for rows in (12, 13, 300):
        values = (words.split() * 100)[:rows]
        text = "id,v\n" + "".join(f"{row},{value}\n" for row, value in enumerate(values))
        assert content(read(text.encode(encoding)))[1] == {"v": values}


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("last", ["Köln", "5 €", "charset=cp1252 é"])
def test_the_only_accent_may_be_in_the_last_row(read, encoding, last):
    text = "id,v\n" + "".join(f"{row},a\n" for row in range(3000)) + f"x,{last}\n"
    table = read(text.encode(encoding))
    assert content(table)[1]["v"][-1] == last
    assert any("'encoding'" in note for note in table.notes) == (encoding == "cp1252")


@pytest.mark.parametrize(("word", "encoding"), [("客户", "gbk"), ("Київ", "cp1251")])
@pytest.mark.parametrize("rows", [1, 2, 10, 11, 200])
def test_a_file_in_another_encoding_is_refused_by_that_cause(read, word, encoding, rows):
    data = (f"{word},v\n" + "".join(f"{row},{word}\n" for row in range(rows))).encode(encoding)
    with pytest.raises(InputError, match="the option 'encoding'"):
        read(data, id=word)
    assert content(read(data, id=word, encoding=encoding))[1] == {"v": [word] * rows}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_a_thousand_accented_ids_are_read_as_they_were_saved(read, encoding):
    towns = np.random.default_rng(0).choice(["MÜ", "KÖ", "TÜ", "LÖ"], 1000)
    ids = [f"{town}-{row}" for row, town in enumerate(towns)]
    text = "id,x\n" + "".join(f"{key},{row % 100}\n" for row, key in enumerate(ids))
    assert list(read(text.encode(encoding)).ids) == ids


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark_is_refused_until_it_is_named(read, encoding):
    with pytest.raises(InputError, match="the option 'encoding'"):
        read(CLEAN.encode(encoding))
    assert content(read(CLEAN.encode(encoding), encoding=encoding)) == content(read(CLEAN))


def test_rows_keep_their_order_and_lines_among_every_irregularity(read):
    table = read('id,v,\na,1,\n\nb,2\n# note\nc,"3\n\n",\n  \nid,v\nd,4\ne,5,\nf,6,\ng,7,\nh,8,')
    assert content(table) == (list("abcdefgh"), {"v": list("12345678")})
    assert list(table.lines) == [2, 4, 6, 11, 12, 13, 14, 15]


def test_a_wrong_encoding_option_is_named(read):
    with pytest.raises(InputError, match=r"not valid utf-8 text.*'encoding'"):
        read(CLEAN.encode("cp1252"), encoding="utf-8")


def test_overrides_settle_what_cannot_be_detected(read):
    table = read("id:v\n1:Київ\n".encode("cp1251"), separator=":", encoding="cp1251")
    assert content(table) == (["1"], {"v": ["Київ"]})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("id,a,b\n1,2,3\n2,3\n3,4,5\n", "line 3 has 2 cells, but the header on line 1 has 3"),
        ('id,a\n1,"x\ny"\n\n2,1 Main St, Apt 2\n', "line 5 has 3 cells.*quotes"),
        ("id,a,b\n1,x,2\n2,Main St, Apt 2,\n3,y,4\n", "line 3 has 4 cells"),
        ("id,a,\n1,x,\n2,Main St, Apt 2,\n3,y,\n", "line 3 has 4 cells"),
        ('id,a\n1,"open\n2,b\n3,c\n', "quote opens on line 2"),
        ('id,a\n1,"open\n2,b\n3,"again\n4,d\n', "quote opens on line 2"),
        ("id,a,a\n1,2,3\n", "two columns are named 'a'"),
        ("", "it is empty"),
        (" \n\n", "it is empty"),
        ("id,a\n", "no rows"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(32, 127)), "not a text file"),
        (b"id,a\n1,\x81\x8d\n", "Save it as UTF-8"),
        (gzip.compress(CLEAN.encode())[:-12], "damaged or cut short"),
        (b"\xd0\xcf\x11\xe0 and so on", "old or password-protected Excel"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_a_broken_file_is_named_with_the_cause(read, data, message):
    with pytest.raises(InputError, match=rf"party\.csv: .*{message}"):
        read(data)


def test_a_path_that_is_no_file(tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv: there is no such file"):
        read_table(tmp_path / "absent.csv", ReadOptions())
    with pytest.raises(InputError, match="a folder"):
        read_table(tmp_path, ReadOptions())
