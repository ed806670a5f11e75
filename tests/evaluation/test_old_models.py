"""``evaluate`` knows which rows the models of earlier releases learnt from."""

import json

import pytest

from flwr_vfl import evaluate
from tests.compatibility.conftest import stores  # noqa: F401


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_model_is_scored_on_its_own_test_rows(stores, version):  # noqa: F811
    data, folder = stores[version] / "data", stores[version] / "none"
    parties = {name: data / f"{name}.csv" for name in "ab"}
    result = evaluate(folder, parties, labels=data / "binary.csv")
    trained = json.loads((folder / "metrics.json").read_text())
    assert result["rows"] == trained["split"]["test"]
    assert result["scores"]["auc"] == pytest.approx(trained["test"]["auc"], abs=1e-4)
