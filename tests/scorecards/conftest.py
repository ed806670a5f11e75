import numpy as np
import pytest

from flwr_vfl import Party, train
from tests.federations import tables, write


def job(kind, rows=700):
    """Three parties and own features, with partial overlap."""
    keys, rng = tables(rows, classes=3 if kind == "multiclass" else 2), np.random.default_rng(1)
    for frame in keys["parties"].values():
        frame.iloc[:, 1:] += 3 * rng.normal(size=(rows, 4))
    if kind == "regression":
        keys["labels"]["y"] = 50 + 10 * sum(frame["x0"] for frame in keys["parties"].values())
    signal = keys["labels"]["y"] / keys["labels"]["y"].std()
    keys["labels"] = keys["labels"].assign(
        age=signal + 2 * rng.normal(size=rows), noise=rng.random(rows)
    )
    keys["parties"]["b"] = keys["parties"]["b"][rows // 5 :]
    return keys


@pytest.fixture(scope="session", params=["binary", "multiclass", "regression"])
def scorecard(request, tmp_path_factory):
    """The folder and the keys of a scorecard in which 'a' is trusted and the others bounded."""
    folder = tmp_path_factory.mktemp("scorecard")
    keys = write(job(request.param), folder)
    parties = keys["parties"] | {"c": Party(data=keys["parties"]["c"], levels=4)}
    settings = {"scorecard": True, "trusted": ["a"], "max_influence": 0.5, "seed": 0}
    train(**keys | {"parties": parties}, out=folder / "model", **settings)
    return folder / "model", keys, request.param
