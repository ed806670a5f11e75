import gzip
import io
import zipfile

import numpy as np
import pandas as pd
import pytest

from flwr_vfl.data.options import ReadOptions
from flwr_vfl.data.sources.reading import read_table
from flwr_vfl.errors import InputError


@pytest.mark.parametrize("kind", ["csv", "parquet", "xlsx", "frame"])
@pytest.mark.parametrize(
    ("key", "fits"), [("max_rows", 3), ("max_columns", 2), ("max_cell_length", 50)]
)
def test_a_limit_is_exact_and_named(tmp_path, kind, key, fits):
    source = frame = pd.DataFrame({"id": [1, 2, 3], "v": ["a", "b" * 50, "c"]})
    if kind != "frame":
        source = tmp_path / f"a.{kind}"
        getattr(frame, f"to_{kind.replace('xlsx', 'excel')}")(source, index=False)
    assert len(read_table(source, ReadOptions(**{key: fits}))) == 3
    with pytest.raises(InputError, match=f"raise the limit '{key}'"):
        read_table(source, ReadOptions(**{key: fits - 1}))


def test_a_small_file_that_unpacks_to_too_much(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"id,v\n" + b"\n" * 3_000_000))
    np.savez_compressed(tmp_path / "a.npz", id=[1], x=np.zeros((1, 600, 600)))
    pd.DataFrame({"id": range(3000), "v": "x" * 1000}).to_parquet(tmp_path / "a.parquet")
    for path in tmp_path.iterdir():
        assert path.stat().st_size < 100_000
        with pytest.raises(InputError, match=r"more than 1 MB.*'max_megabytes'"):
            read_table(path, ReadOptions(max_megabytes=1))


def test_an_array_header_that_claims_terabytes(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("id.npy", header.getvalue())
    with pytest.raises(InputError, match="max_megabytes"):
        read_table(tmp_path / "a.npz", ReadOptions())


def test_a_line_without_end(read):
    with pytest.raises(InputError, match="a line has more than"):
        read("id,v\n1," + "x" * 600_000, max_cell_length=100, max_columns=10)
