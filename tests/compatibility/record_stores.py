"""Write ``format-N.zip``: made-up data, what a release stored for it, and its predictions.

An archive stands for files that users have, so it is never written by later code. Format 1 is
commit 9951c25, and format 2 is a727401. To add a case:

    mkdir -p build/old && git archive COMMIT flwr_vfl | tar -x -C build/old
    PYTHONPATH=build/old:. python -P -m tests.compatibility.record_stores
"""

import contextlib
import json
import logging
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from flwr_vfl import storage
from tests.compatibility.cases import (
    CHECKPOINTS,
    MODELS,
    embeddings_of,
    of_format,
    predict_case,
    train_case,
)

_ROWS, _NEW = 150, 24


def write_data(folder):
    """Write noisy views of one hidden number. Some rows are absent, and "a" lies in some."""
    rng = np.random.default_rng(0)
    count = _ROWS + _NEW
    hidden, ids = rng.normal(size=count), [f"{row:04d}" for row in range(count)]

    def view():
        return hidden + 0.4 * rng.normal(size=count)

    binary = np.where(hidden > 0.3, "yes", "no")
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta((30 * view()).round(), "D")
    tables = {
        "binary": {"y": binary},
        "multiclass": {"y": np.array(["low", "mid", "high"])[np.digitize(hidden, [-0.5, 0.5])]},
        "regression": {"y": 100 + 10 * hidden},
        "own": {"y": binary, "age": 40 + 9 * view(), "plan": rng.choice(["x", "y"], count)},
        "a": {"u": view(), "v": view(), "w": -view()},
        "b": {"amount": np.exp(view()), "grade": np.array([*"ABC"])[np.digitize(view(), [-1, 0])]},
        "c": {"since": days, "flag": view() > 0, "z": np.where(view() > 1.2, np.nan, view())},
    }
    frames = {name: pd.DataFrame({"id": ids} | columns) for name, columns in tables.items()}
    frames["a"].loc[count - 6 :, ["u", "v", "w"]] *= -4
    frames["c"] = frames["c"].drop(range(3, count, 7))
    folder.mkdir()
    for name, frame in frames.items():
        frame.loc[: _ROWS - 1].to_csv(folder / f"{name}.csv", index=False, float_format="%.2f")
        if name in ("own", "a", "b", "c"):
            new = frame.loc[_ROWS:].drop(columns="y", errors="ignore")
            new.to_csv(folder / f"{name}-new.csv", index=False, float_format="%.2f")


@contextlib.contextmanager
def interrupted_after_round_1():
    def interrupt(record):
        if record.getMessage().startswith("Round 1 of"):
            raise KeyboardInterrupt

    logger = logging.getLogger("flwr.vfl")
    logger.setLevel(logging.INFO)
    logger.addFilter(interrupt)
    with contextlib.suppress(KeyboardInterrupt):
        yield
    logger.removeFilter(interrupt)


def _stop(server_round, arrays):
    raise KeyboardInterrupt


def record(folder, scratch):
    data = folder / "data"
    write_data(data)
    for case in of_format(MODELS | CHECKPOINTS, storage.FORMAT_VERSION):
        out = folder / case
        if case in CHECKPOINTS:
            with interrupted_after_round_1():
                train_case(
                    case, data, out, **({"evaluate_fn": _stop} if "scorecard" in case else {})
                )
            out = scratch / case
        metrics = train_case(case, data, out)
        expected = {
            "exchanges": metrics["exchanges"],
            "predictions": predict_case(case, data, out).to_dict("list"),
            "embeddings": embeddings_of(case, data, out),
        }
        (folder / f"{case}.json").write_text(json.dumps(expected))
    # It names this machine's folders, and only an audit reads it.
    for job in folder.glob("*/job.json"):
        job.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as scratch:
        record(Path(folder), Path(scratch))
        shutil.make_archive(
            str(Path(__file__).with_name(f"format-{storage.FORMAT_VERSION}")), "zip", folder
        )
