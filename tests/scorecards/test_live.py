"""A scorecard's points, reasons and intervals are the same live as in a batch."""

import pandas as pd
import pytest
from fastapi.testclient import TestClient

from flwr_vfl import Predictor, predict
from flwr_vfl.cli import main
from flwr_vfl.prediction.endpoint.api import Endpoint
from flwr_vfl.prediction.endpoint.following import Follower

BOTH = {"certify": True, "explain": True}
CODES = {"x0": "first", "x1": "second"}


@pytest.fixture
def case(scorecard):
    """The folder, the parties of which one has reason codes, some rows, and their predictions."""
    out, keys, _ = scorecard
    parties = keys["parties"] | {"b": {"data": keys["parties"]["b"], "reason_codes": CODES}}
    # The party b lacks the first half of them.
    rows = pd.read_csv(keys["labels"], dtype={"id": str}).drop(columns="y")[120:160]
    expected = predict(out, parties, rows=rows, **BOTH)
    assert expected["reasons"].str.contains("b: ").any()
    return out, parties, rows.to_dict("records"), expected.to_dict("records")


def assert_alike(found, expected):
    # JSON has null for NaN.
    frames = (pd.DataFrame(rows).astype({"probability": float}) for rows in (found, expected))
    pd.testing.assert_frame_equal(*frames, check_dtype=False, atol=1e-5)


def test_single_rows_from_sealed_tables_and_from_the_cache(case):
    out, parties, rows, expected = case
    predictor = Predictor(out, parties, matching="private", cache_seconds=600)
    predictor.prefetch([row["id"] for row in rows[::2]])
    found = [predictor.predict([row], **BOTH).to_dict("records")[0] for row in rows[15:25]]
    assert_alike(found, expected[15:25])


def test_the_endpoint_takes_them_from_its_flags_or_from_a_request(case, monkeypatch):
    out, parties, rows, expected = case
    apps = []
    monkeypatch.setenv("FLWR_VFL_TOKEN", "token")
    monkeypatch.setattr(
        "flwr_vfl.prediction.endpoint.server.run_endpoint",
        lambda load, *rest: apps.append(Endpoint(Follower(load), *rest).app),
    )
    flags = [f"--party={file}" for file in (parties["a"], parties["b"]["data"], parties["c"])]
    flags += [f"--set=parties.b.reason_codes.{column}={code}" for column, code in CODES.items()]
    with pytest.raises(SystemExit, match="0"):
        main(["endpoint", str(out), *flags, "--explain", "--deadline=60"])
    client = TestClient(apps[0], headers={"Authorization": "Bearer token"})
    found = client.post("/v1/predict", json={"rows": rows, "certify": True}).json()["predictions"]
    assert_alike(found, expected)
    plain = client.post("/v1/predict", json={"rows": rows[:1], "explain": False}).json()
    assert "reasons" not in plain["predictions"][0]
