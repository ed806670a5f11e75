"""A stock SuperLink and SuperNodes on loopback, with TLS and node authentication, behind nginx."""

import math
import shutil
import sqlite3
import ssl
from contextlib import closing
from http.client import HTTPSConnection

import pandas as pd
import pytest
import tomli_w

import flwr_vfl
from flwr_vfl.deployment import submission
from flwr_vfl.deployment.registration import register
from flwr_vfl.deployment.requirements import party_requirements
from flwr_vfl.deployment.scaffold import write_deployment
from flwr_vfl.settings import read_toml
from flwr_vfl.store import storage
from simulations.deployment.cluster import Cluster, free_address, free_port
from simulations.deployment.launching import renew_stores, repeat_noise
from simulations.deployment.traffic import start_endpoint
from tests.deployment.small_install import only_requirements
from tests.federations import make_job, tables, write

# If a node ever imports the bundle's code, this leaves a file in the node's folder.
TELLTALE = 'open("ran-the-bundle", "w").close()\n'
pytestmark = pytest.mark.slow


def edit(file, **keys):
    before = read_toml(file)
    tables = {key: before[key] | keys[key] for key in ("data", "rows") if key in keys}
    file.write_text(tomli_w.dumps(before | keys | tables))


def stored_counts(cluster):
    """Return how many runs and nodes the SuperLink knows."""
    with closing(sqlite3.connect(cluster.holder / "superlink.db")) as database:
        count = "SELECT COUNT(*) FROM {}".format
        return {table: database.execute(count(table)).fetchone()[0] for table in ("run", "node")}


@pytest.fixture(scope="module")
def keys():
    return tables(240)


@pytest.fixture(scope="module")
def job(keys, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployment")
    early = {name: frame[:200] for name, frame in keys["parties"].items()}
    files = write(keys | {"labels": keys["labels"][:200], "parties": early}, folder / "data")
    return make_job(files, folder / "out", patience=900)


@pytest.fixture(scope="module")
def cluster(job):
    """A deployment that has trained. The party a runs the bundle, and the others serve.

    The parties b and c can import only what their requirements.txt would have installed, and that
    of b is written for a scorecard.
    """
    write_deployment(job, free_address())
    renew_stores(job)
    repeat_noise(job)
    trees = party_requirements(flwr_vfl.Party(data="b.csv", learner="trees"))
    (job.out / "parties" / "b" / "requirements.txt").write_text(trees)
    with (job.out / "app" / "client_app.py").open("a") as file:
        file.write(TELLTALE)
    with Cluster(job.out) as cluster:
        cluster.start_link()
        pins = {name: cluster.register(name) for name in job.names}
        assert read_toml(cluster.holder / "label-holder.toml")["pins"] == pins
        cluster.start_node("a")
        cluster.environment = only_requirements(job.out / "parties" / "b")
        cluster.start_node("b", serve=True)
        # Nothing listens there, so c answers only if it reaches its node directly.
        cluster.environment = {"HTTP_PROXY": f"http://127.0.0.1:{free_port()}"}
        cluster.environment |= only_requirements(job.out / "parties" / "c")
        cluster.start_node("c", serve=True)
        cluster.environment = {}
        for name in job.names:
            cluster.wait_until_joined(name)
        status, output = cluster.run()
        assert status == 0, output
        yield cluster


def test_a_second_run_scores_new_rows_as_a_simulation_does(cluster, job, keys, tmp_path):
    path = cluster.holder / "store" / "models" / "default" / "metrics.json"
    metrics = storage.load_json(path, "metrics")
    assert (metrics["rows"], metrics["exchanges"]) == (200, 7)
    assert metrics["privacy"]["gradient_epsilon"] == 3
    # The ciphertexts: in the clear, all that crosses for so few rows is far less.
    assert metrics["bytes"] > 1e6
    new = {name: frame[200:] for name, frame in keys["parties"].items()}
    new["c"] = new["c"][1:]
    for name, frame in new.items():
        frame.to_csv(job.out / "parties" / name / "new.csv", index=False)
        edit(job.out / "parties" / name / "party.toml", data={"week-12": "new.csv"})
    rows = keys["labels"][200:][["id"]]
    rows.to_csv(cluster.holder / "new.csv", index=False)
    settings = {"rows": {"week-12": "new.csv"}, "predict": {"patience": 900}}
    edit(cluster.holder / "label-holder.toml", **settings)
    status, output = cluster.run(action="predict", dataset="week-12")
    assert status == 0, output

    path = cluster.holder / "store" / "predictions" / "default" / "week-12.csv"
    found = pd.read_csv(path, dtype={"id": str}, keep_default_na=False)
    assert found["id"].tolist() == rows["id"].tolist()
    assert found["missing"].tolist() == ["c"] + [""] * 39
    assert (found["prediction"] == keys["labels"]["y"][200:].to_numpy()).mean() > 0.85
    files = {name: party.data for name, party in job.parties.items()}
    flwr_vfl.train(labels=job.labels, target="y", parties=files, out=tmp_path, seed=0)
    simulated = flwr_vfl.predict(tmp_path, new, rows=rows)
    assert found["probability"].tolist() == pytest.approx(list(simulated["probability"]), abs=0.01)


def test_a_scorecard_trains_and_explains_live(cluster, job):
    # The stock party has answered a lookup above, and takes many seconds for each message.
    file = cluster.holder / "label-holder.toml"
    before = file.read_text()
    edit(file, parties=["b", "c"], scorecard=True, max_influence=3.0, gradient_epsilon="off")
    edit(job.out / "parties/b/party.toml", learner="trees", levels=8, reason_codes={"x0": "R1"})
    status, output = cluster.run(model="card")
    assert status == 0, output
    client = start_endpoint(cluster, "card", deadline=300)
    file.write_text(before)
    rows = [{"id": "00007"}, {"id": "stranger"}]
    reply = client.post("/v1/predict", json={"rows": rows, "certify": True, "explain": True})
    known, unknown = reply.json()["predictions"]
    assert (known["missing"], unknown["missing"], unknown["prediction"]) == ("", "b|c", None)
    assert int(known["prediction"]) == pd.read_csv(job.labels)["y"][7]
    points = known["points_base"] + known["points_b"] + known["points_c"]
    assert 1 / (1 + math.exp(-points)) == pytest.approx(known["probability"], abs=1e-4)
    assert known["low"] <= known["probability"] <= known["high"]
    assert known["points_b"] != 0
    assert "stranger" not in cluster.output("endpoint")


def test_a_party_has_no_need_of_the_label_holders_libraries(cluster):
    cluster.environment = only_requirements(folder := cluster.folder / "parties" / "c")
    cluster.start(
        "import", folder, 'for m in ray pandas matplotlib; do python -c "import $m" || :; done'
    )
    cluster.environment = {}
    assert cluster.finish("import")[1].count("No module named") == 3


def test_a_party_that_serves_never_runs_the_bundle(cluster):
    assert [path.parent.name for path in cluster.folder.rglob("ran-the-bundle")] == ["a"]


def test_the_gateway_refuses_a_run_and_a_key(cluster, monkeypatch):
    (home := cluster.folder / "parties" / "outsider").mkdir()
    cluster.call(cluster.command("ssh-keygen"), home)
    outside = {"address": cluster.gateway.address, "root-certificates": f"{cluster.holder}/ca.crt"}
    (home / "config.toml").write_text(tomli_w.dumps({"superlink": {"vfl": outside}}))
    monkeypatch.setenv("FLWR_HOME", str(home))
    file, before = cluster.holder / "label-holder.toml", stored_counts(cluster)
    settings, shown = file.read_text(), []
    with pytest.raises(flwr_vfl.VflError, match="did not start"):
        submission.submit(str(cluster.folder / "app"), "vfl", [], shown.append)
    with pytest.raises(flwr_vfl.VflError, match="was not registered") as refusal:
        register("b", home / "node-key.pub", "vfl", file)
    assert (stored_counts(cluster), file.read_text()) == (before, settings)
    assert before["node"] == 3
    assert "403" in " ".join(shown), refusal.value
    assert "403" in str(refusal.value)


@pytest.mark.parametrize(
    "path",
    [
        "/v1/control/list-runs",
        "/v1/runtime/acquire-task",
        "/v1/fleet/register-node",
        "/v1/fleet/../control/list-runs",
        "/v1/fleet/%2e%2e/control/list-runs",
        "//v1/fleet//register-node",
    ],
)
def test_the_gateway_passes_nothing_but_the_nodes_api(cluster, path):
    trust = ssl.create_default_context(cafile=cluster.holder / "ca.crt")
    with closing(HTTPSConnection("127.0.0.1", cluster.gateway.port, context=trust)) as connection:
        connection.request("POST", path)
        reply = connection.getresponse()
        assert (reply.status, b"nginx" in reply.read()) == (403, True)


def test_a_node_refuses_a_process_that_lacks_its_secret(cluster):
    assert "asks for no secret" not in cluster.output("b-serve")
    command = f"flwr-vfl serve party.toml --port {cluster.ports['b']}"
    cluster.start("secretless", cluster.folder / "parties" / "c", command)
    status, output = cluster.finish("secretless")
    assert (status, "Waiting" in output) == (2, False)
    assert "--superexec-auth-secret-file" in output


def test_an_unregistered_node_cannot_join(cluster):
    (cluster.folder / "parties" / "stranger").mkdir()
    shutil.copy(cluster.folder / "parties/a/party.toml", cluster.folder / "parties/stranger")
    cluster.start_node("stranger")
    status, output = cluster.finish("stranger")
    assert status != 0
    assert "Failed to activate SuperNode" in output


def test_a_failed_run_ends_with_its_reason_and_a_status(cluster):
    status, output = cluster.run()
    assert status == 2
    assert "Error: The run failed:" in output
    assert "already holds a model" in output
    assert "Traceback" not in output


def test_a_run_that_cannot_start_is_reported(job, tmp_path, monkeypatch):
    write_deployment(job.model_copy(update={"out": tmp_path}), free_address())
    readme = tmp_path / "README.md"
    spoilt = readme.read_text().replace(",IP:127.0.0.1", "").replace('"127.0.0.1:', '"localhost:')
    readme.write_text(spoilt)
    monkeypatch.setattr(submission, "_START_SECONDS", 1)
    with Cluster(tmp_path) as cluster:
        cluster.start_link()
        monkeypatch.setenv("FLWR_HOME", str(cluster.holder / ".flwr"))
        with pytest.raises(flwr_vfl.VflError, match=r"did not start.*add IP:127\.0\.0\.1"):
            submission.submit(str(tmp_path / "app"), "vfl", [], print)
