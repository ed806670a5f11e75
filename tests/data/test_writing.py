import csv
import io

import numpy as np
import pandas as pd
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from flwr_vfl.data.writing import csv_bytes


def test_formulas_stay_text_and_numbers_stay_numbers():
    frame = pd.DataFrame(
        {
            "id": ["=1+1", "@SUM(A1)", "-2+3", "-7", "a,é"],
            "+cmd": ["\tx", " =A1", "'=x", "'plain", None],
            "p": np.array([-0.1, 1e-9, np.nan, 2, 3], np.float32),
            "ok": [True, False, True, True, True],
        }
    )
    assert list(csv.reader(io.StringIO(csv_bytes(frame).decode()))) == [
        ["id", "'+cmd", "p", "ok"],
        ["'=1+1", "'\tx", "-0.1", "true"],
        ["'@SUM(A1)", "' =A1", "1e-09", "false"],
        ["'-2+3", "''=x", "", "true"],
        ["-7", "'plain", "2.0", "true"],
        ["a,é", "", "3.0", "true"],
    ]


def test_cells_are_quoted_only_if_a_spreadsheet_could_split_them():
    def written(cell):
        return csv_bytes(pd.DataFrame({"id": [cell], "p": np.float32(0.1)}))

    assert written("a") == b"id,p\na,0.1\n"
    for separator in ",;\t\r\n":
        assert f'\n"a{separator}=1",'.encode() in written(f"a{separator}=1")


def test_a_frame_without_rows_keeps_its_header():
    assert csv_bytes(pd.DataFrame({"id": [], "=p": []})) == b"id,'=p\n"


@settings(
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.lists(st.text("'=+-@\t\r\n ,;\"1a", min_size=1).filter(str.strip), min_size=1, unique=True)
)
def test_written_ids_read_back_unchanged(read, ids):
    assert list(read(csv_bytes(pd.DataFrame({"id": ids, "prediction": 1}))).ids) == ids
