"""The HTTP endpoint on loopback, with a simulated job's parties in its process."""

import json
import logging
import re
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from flwr_vfl import PartyHook, predict, train
from flwr_vfl.cli import main
from flwr_vfl.prediction.endpoint.api import MAX_BODY_BYTES
from tests.federations import tables, write

KEYS = tables(80, ("a", "b"))
KEYS["labels"]["age"], KEYS["labels"]["debt"] = (KEYS["parties"]["a"].pop(c) for c in ("x2", "x3"))
ROWS = KEYS["labels"].drop(columns="y").to_dict("records")
TOKEN, MARKER = "a token", "marked"
GATE = threading.Event()


class Gated(PartyHook):
    def on_inputs(self, inputs, context):
        GATE.wait()
        return inputs


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("endpoint")
    keys = write(KEYS, folder)
    train(**keys, out=folder / "out", seed=0, defense="none")
    flags = [f"--party={file}" for file in keys["parties"].values()]
    return SimpleNamespace(out=folder / "out", files=keys["parties"], flags=flags)


@pytest.fixture
def start(job, monkeypatch):
    """Return a function that runs ``flwr-vfl endpoint`` on a thread, and gives a client for it."""
    running, run = [], uvicorn.Server.run
    monkeypatch.setenv("FLWR_VFL_TOKEN", TOKEN)
    monkeypatch.setattr(uvicorn.Server, "run", lambda *given: (running.append(given), run(*given)))
    GATE.set()

    def command(folder, flags):
        with pytest.raises(SystemExit):
            main(["endpoint", str(folder), *job.flags, "--port=0", *flags])

    def start(*flags, folder=job.out):
        ended = threads.submit(command, folder, flags)
        while not running:
            assert not ended.done()
            time.sleep(0.01)
        host, port = running[0][1][0].getsockname()
        headers = {"Authorization": f"Bearer {TOKEN}"}
        return httpx.Client(
            base_url=f"http://{host}:{port}", headers=headers, trust_env=False, timeout=60
        )

    with ThreadPoolExecutor(1) as threads:
        yield start
        GATE.set()
        for server, _ in running:
            server.should_exit = server.force_exit = True


def score(client, rows=ROWS[:1]):
    reply = client.post("/v1/predict", json={"rows": rows})
    assert reply.status_code == 200, reply.text
    return reply.json()["predictions"]


def until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.02)
    raise AssertionError("It never happened.")


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return next(s.value for s in samples if (s.name, s.labels) == (f"flwr_vfl_{name}", labels))


@pytest.mark.slow
def test_concurrent_callers_get_the_answers_of_predict_and_are_counted(start, job):
    client, expected = start("--cache-seconds=600"), predict(job.out, job.files, rows=ROWS)
    assert client.base_url.host == "127.0.0.1"
    with ThreadPoolExecutor(8) as threads:
        found = [
            row for rows in threads.map(lambda r: score(client, [r]), ROWS[:16]) for row in rows
        ]
    for row, wanted in zip(found, expected.to_dict("records"), strict=False):
        assert row == pytest.approx(wanted, abs=1e-5)
    ids = [row["id"] for row in ROWS[16:20]]
    assert client.post("/v1/prefetch", json={"ids": ids}).json() == {"missing": []}
    stranger = {"id": 7, "age": None, "debt": "3.5"}
    assert [row["missing"] for row in score(client, [*ROWS[15:20], stranger])] == [""] * 5 + ["a|b"]
    assert (metric(client, "rows_total"), metric(client, "cached_rows_total")) == (22, 5)
    assert metric(client, "missing_rows_total", party="b") == 1
    assert metric(client, "requests_total", route="/v1/predict", status="200") == 17


def test_only_health_and_the_description_need_no_token(start):
    client = start()
    for header in ("", "Bearer", "Bearer a", f"Basic {TOKEN}", "Bearer é".encode()):
        client.headers["Authorization"] = header if isinstance(header, str) else ""
        for method, path in (
            ("POST", "/v1/predict"),
            ("POST", "/v1/prefetch"),
            ("GET", "/metrics"),
        ):
            reply = client.request(method, path, content=b"{", headers={"Authorization": header})
            assert (reply.status_code, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert client.get("/health").json() == {"status": "ok"}
    described = client.get("/openapi.json").json()
    operation = described["paths"]["/v1/predict"]["post"]
    assert operation["security"] == [{"HTTPBearer": []}]
    assert "rows" in operation["requestBody"]["content"]["application/json"]["schema"]["required"]
    references = set(re.findall(r'"\$ref": "[^"]*/(\w+)"', json.dumps(described)))
    assert references == set(described["components"]["schemas"])


def test_bad_requests_are_named_and_no_row_reaches_the_log(start, capfd, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "uvicorn")
    client, row = start("--set=max_request_rows=3"), {"id": MARKER, "age": 1, "debt": 2}
    for body, status, text in [
        (b'{"rows": [{"id": "marked"', 400, "Invalid JSON"),
        (b"\xff", 400, "Invalid JSON"),
        (b"[" * 100_000, 400, "Invalid JSON"),
        (b'{"rows": [{"id": "1", "age": NaN}]}', 422, "rows.0.age: A cell should be"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "over 8 MB"),
        (iter([b" " * MAX_BODY_BYTES, b" "]), 413, "over 8 MB"),
        ([row], 422, "The body: Input should be an object"),
        ({"row": [row]}, 422, "row"),
        ({"rows": []}, 422, "at least 1"),
        ({"rows": [MARKER]}, 422, "rows.0: Input should be an object"),
        ({"rows": [{}]}, 422, "the rows to score"),
        ({"rows": [row | {"age": [MARKER]}]}, 422, "rows.0.age: A cell should be"),
        ({"rows": ROWS[:4]}, 413, "max_request_rows is 3"),
        ({"rows": [{"age": 1, "debt": 2}]}, 422, "no id column"),
        ({"rows": [row | {"id": None}]}, 422, "id"),
        ({"rows": [{"id": MARKER}]}, 422, "'age', 'debt', missing here"),
        ({"rows": [{"id": MARKER, "age": 1}]}, 422, "column 'debt', missing here"),
        ({"rows": [row, {"id": "2", "age": 1}]}, 422, "rows.1 lacks the column 'debt'"),
        ({"rows": [row, row]}, 422, MARKER),
        ({"rows": [row], "certify": "yes"}, 422, "certify"),
    ]:
        sent = {"json": body} if isinstance(body, dict | list) else {"content": body}
        reply = client.post("/v1/predict", **sent)
        assert (reply.status_code, text in reply.json()["detail"]) == (status, True), reply.text
    assert "cache_seconds" in client.post("/v1/prefetch", json={"ids": [MARKER]}).json()["detail"]
    noted = client.post(
        f"/v1/predict?id={MARKER}", json={"rows": [*ROWS[:2], row | {"age": MARKER}]}
    )
    assert MARKER in noted.json()["notes"][0]
    failing = lambda model, ids, *rest, **more: int(ids[0])  # noqa: E731
    monkeypatch.setattr("flwr_vfl.prediction.scoring.prediction_frame", failing)
    assert client.post("/v1/predict", json={"rows": [row]}).status_code == 500
    logged = "".join(capfd.readouterr()) + caplog.text
    assert "failed with ValueError" in logged
    assert MARKER not in logged


def test_a_slow_party_and_a_full_queue_are_refused_until_it_is_back(start, capfd):
    gated = f'--set=parties.b.hooks=["{__name__}:Gated"]'
    client, body = start(gated, "--deadline=1", "--set=max_requests=1"), {"rows": ROWS[:1]}
    assert client.get("/ready").json()["failed"] == []
    GATE.clear()
    with ThreadPoolExecutor(1) as threads:
        late = threads.submit(client.post, "/v1/predict", json=body)
        while not metric(client, "requests_in_progress"):
            assert not late.done()
        refused = client.post("/v1/predict", json=body)
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
    assert (late.result().status_code, "b" in late.result().json()["failed"]) == (503, True)
    assert "party 'b': it did not answer within the deadline" in late.result().json()["detail"]
    assert metric(client, "party_up", party="b") == 0
    assert metric(client, "failed_rows_total", party="b") == 1
    unknown = client.get("/ready", headers={"Authorization": ""})
    assert (unknown.status_code, unknown.json()) == (503, {"status": "not ready"})
    assert client.get("/health").status_code == 200
    GATE.set()
    until(lambda: client.get("/ready").status_code == 200)
    assert score(client)[0]["missing"] == ""
    assert "The party 'b' answers again" in capfd.readouterr().err


def test_an_optional_partys_file_can_go_and_come_back_changed(start, job):
    client, original = start("--set=optional=b"), job.files["b"].read_bytes()

    def named():
        return [(row["missing"], row["failed"]) for row in score(client, ROWS[:2])]

    try:
        job.files["b"].unlink()
        assert named() == [("b", "b")] * 2
        assert client.get("/ready").json()["failed"] == ["b"]
        KEYS["parties"]["b"][1:].to_csv(job.files["b"], index=False)
        assert named() == [("b", ""), ("", "")]
    finally:
        job.files["b"].write_bytes(original)
    kinds = ("missing", "failed", "lacking")
    assert [metric(client, f"{kind}_rows_total", party="b") for kind in kinds] == [3, 2, 1]


def test_lost_zeros_and_own_values_far_outside_training_are_noted(start):
    rows = [ROWS[7] | {"id": 7}, ROWS[8] | {"debt": 1e4}]
    notes = " ".join(start().post("/v1/predict", json={"rows": rows}).json()["notes"])
    assert "b: 1 id would match but for leading zeros" in notes
    assert re.search("debt.* far outside the values of training", notes)


def test_it_follows_a_promotion_and_a_rollback_and_stops_at_a_deletion(start, job, tmp_path, quick):
    first, second = shutil.copytree(job.out, tmp_path / "first"), tmp_path / "second"
    only_a = {"parties": {"a": job.files["a"]}}
    train(**KEYS | only_a, out=second, seed=1, rounds=1, defense="none", model="new")
    expected = {
        "default": predict(first, job.files, rows=ROWS[:1])["probability"][0],
        "new": predict(second, **only_a, rows=ROWS[:1])["probability"][0],
    }
    client = start(folder=first)

    def model():
        reply = client.post("/v1/predict", json={"rows": ROWS[:1]}).json()
        assert reply["predictions"][0]["probability"] == pytest.approx(expected[reply["model"]])
        return reply["model"]

    def models(*flags):
        with pytest.raises(SystemExit, match="0"):
            main(["models", str(first), *flags])

    assert model() == "default"
    models("--promote", str(second))
    until(lambda: model() == "new")
    models("--roll-back")
    until(lambda: model() == "default")
    models("--delete", "default")
    refused = client.post("/v1/predict", json={"rows": ROWS[:1]})
    assert (refused.status_code, "deleted" in refused.json()["detail"]) == (503, True)
    assert client.get("/ready").status_code == 503


@pytest.mark.parametrize(
    ("token", "flag", "message"),
    [
        (" ", "--port=0", "Set FLWR_VFL_TOKEN"),
        (TOKEN, "--port={taken}", "Cannot listen on 127.0.0.1"),
        (TOKEN, "--port=70000", "'port' cannot be 70000"),
        (TOKEN, "--deadline=0", "'deadline' cannot be 0"),
        (TOKEN, "--party=c=c.csv", "no party 'c'"),
        (TOKEN, "--set=parties.b.data=gone.csv", "Party 'b': gone.csv: there is no such file"),
        (TOKEN, "--set=parties.b.data={out}/../labels.csv", "Party 'b':.*missing here"),
    ],
)
def test_a_mistake_stops_the_start(job, monkeypatch, capsys, token, flag, message):
    monkeypatch.setenv("FLWR_VFL_TOKEN", token)
    monkeypatch.setattr(uvicorn.Server, "run", None)
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(SystemExit) as caught:
        main(
            [
                "endpoint",
                str(job.out),
                *job.flags,
                "--port=0",
                flag.format(taken=other.getsockname()[1], out=job.out),
            ]
        )
    assert caught.value.code == 2
    assert re.search(message, capsys.readouterr().err)
