"""What ``flwr-vfl new`` writes, run in this process, and what ``flwr-vfl log`` says about it."""

import io
import shlex
import sys
import zipfile
from pathlib import Path

import pytest
from flwr.app import Context, RecordDict
from flwr.cli.build import build_fab_from_disk
from flwr.clientapp import ClientApp
from typer.main import get_command

from flwr_vfl import VflError, cli, server_app
from flwr_vfl.cli import main
from flwr_vfl.clients.app import add_file_handlers
from flwr_vfl.clients.config import load_party
from flwr_vfl.clients.settings import PRESETS
from flwr_vfl.deployment import registration
from flwr_vfl.deployment.gateway import Gateway
from flwr_vfl.deployment.instructions import instructions
from flwr_vfl.protocol.envelope import HELLO, LOOKUP, MATCH
from flwr_vfl.settings import read_toml
from flwr_vfl.simulation.runtimes.local import LocalGrid
from flwr_vfl.store import storage
from simulations.deployment.cluster import shell_blocks
from tests.federations import record, tables, write

NEW = "new --labels labels.csv --target y --party a.csv --party 'my shop=b.csv' --out out"
SETTINGS = "--set gradient_epsilon=off --set defense=none --set seed=3 --set parties.a.max_ids=70"


def command(line):
    with pytest.raises(SystemExit) as caught:
        main(shlex.split(line))
    return caught.value.code


@pytest.fixture
def out(tmp_path, monkeypatch, quick):
    write(tables(60, ("a", "b")), tmp_path)
    monkeypatch.chdir(tmp_path)
    assert command(f"{NEW} {SETTINGS}") == 0
    monkeypatch.setenv("FLWR_VFL_LABEL_HOLDER", "out/label-holder/label-holder.toml")
    return tmp_path / "out"


def run(out, **config):
    """Run both apps on the deployment's files, and return the messages."""
    files = sorted(out.glob("parties/*/party.toml"))
    app = add_file_handlers(ClientApp(), lambda c: files[c.node_config["partition-id"]])
    crossed = record(grid := LocalGrid(app, len(files)))
    config = read_toml(out / "app" / "pyproject.toml")["tool"]["flwr"]["app"]["config"] | config
    server_app()(grid, Context(1, 1, {}, RecordDict(), config))
    return crossed


def test_the_bundle_holds_the_two_apps_whatever_lies_beside_them(out):
    for stray in ("secrets.json", "party.toml", "notes.md", "export.py"):
        (out / "app" / stray).write_text("{}")
    bundle = zipfile.ZipFile(io.BytesIO(build_fab_from_disk(out / "app")))
    names = {"pyproject.toml", "server_app.py", "client_app.py", ".info/CONTENT"}
    assert set(bundle.namelist()) == names
    assert str(out.parent).encode() not in b"".join(map(bundle.read, names))


def test_each_side_gets_its_own_settings_and_nobody_the_seed(out):
    labels, data = ({"train": str(out.parent / f"{name}.csv")} for name in ("labels", "a"))
    party = {"name": "a", "store": "store", "max_ids": 70, "data": data}
    assert read_toml(out / "parties" / "a" / "party.toml") == party
    assert read_toml(out / "label-holder" / "label-holder.toml") == {
        "parties": ["a", "my shop"],
        "store": "store",
        "target": "y",
        "defense": "none",
        "gradient_epsilon": "off",
        "labels": labels,
        "rows": {},
    }
    assert (
        "register 'my shop' 'parties/my shop/node-key.pub' vfl" in (out / "README.md").read_text()
    )


@pytest.mark.parametrize(
    ("flags", "said", "unsaid"),
    [
        ("", ["encrypted", "ε = 3 ", "From a, my shop it gets at most 5 bits"], ["**"]),
        ("--set gradient_epsilon=off", ["can read every training label"], ["encrypted"]),
        ("--set gradient_epsilon=off --label-epsilon 2", ["randomised at ε = 2"], ["**"]),
        ("--set schedule=epoch", ["can read every training label", "real numbers"], ["bits"]),
        ("--set parties.a.levels=4", ["From a it gets at most 2 bits", "From my shop"], ["**"]),
    ],
)
def test_the_readme_says_what_these_settings_reveal(tmp_path, monkeypatch, flags, said, unsaid):
    monkeypatch.chdir(tmp_path)
    assert command(f"{NEW} {flags}") == 0
    readme = " ".join(Path("out/README.md").read_text().split())
    assert [words for words in (*said, *unsaid) if words in readme] == said
    party = Path("out/parties/a/party.toml").read_text()
    assert ('Remove the line to refuse.\nlevels = "off"' in party) == ("epoch" in flags)


def test_new_takes_every_flag_of_train(tmp_path, monkeypatch, capsys):
    commands = get_command(cli.app).commands
    train, new = ({flag.opts[0] for flag in commands[name].params} for name in ("train", "new"))
    assert new == train | {"--superlink"}
    monkeypatch.chdir(tmp_path)
    assert command(f"{NEW} --positive yes --trusted a --privacy strict --seed 1") == 0
    holder = read_toml(Path("out/label-holder/label-holder.toml"))
    assert (holder["positive"], holder["trusted"]) == ("yes", ["a"])
    assert read_toml(Path("out/parties/a/party.toml"))["privacy"] == "strict"
    assert "only a simulation uses them: seed" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("address", "listen", "link"),
    [
        ("vfl.example.org:8000", "8000", 8001),
        ("vfl.example.org:443", "443", 8001),
        ("localhost:9000", "127.0.0.1:9000", 9001),
        ("[2001:db8::1]:9000", "[::]:9000", 9001),
    ],
)
def test_the_superlink_is_on_loopback_wherever_the_gateway_is(address, listen, link):
    gateway = Gateway.at(address)
    assert f"listen {listen} ssl;" in gateway.config()
    assert f"server 127.0.0.1:{link};" in gateway.config()
    assert f"flower-superlink --host 127.0.0.1 --port {link} " in instructions(["a"], gateway)


def test_registering_pins_a_name_and_keeps_the_rest_of_the_file(out, monkeypatch, capsys):
    file, nodes = out / "label-holder/label-holder.toml", iter([2**64 - 1, 5, 6])
    file.write_text(before := file.read_text() + "# Mine.\n")
    monkeypatch.setattr(registration, "ask_flwr", lambda *_: {"node-id": next(nodes)})
    assert command("register myshop a.csv") == command("register a absent.pub") == 2
    assert "Did you mean 'my shop'" in capsys.readouterr().err
    for name in ("a", "'my shop'", "'my shop'"):
        assert command(f"register {name} a.csv") == 0
    assert read_toml(file)["pins"] == {"a": 2**64 - 1, "my shop": 6}
    assert file.read_text().startswith(before)


def test_new_overwrites_nothing_and_checks_the_address(out, capsys):
    assert command(NEW) == command(f"{NEW}2 --superlink nowhere") == 2
    assert command(f"{NEW}2 --base earlier") == 2
    errors = capsys.readouterr().err
    assert "out is not an empty folder" in errors
    assert "Write it as HOST:PORT" in errors
    assert "no model to go on from" in errors
    assert not out.with_name("out2").exists()


def test_a_deployment_matches_privately_and_compares_two_models(out):
    crossed = run(out) + run(out, model="second")
    queries = [m.content["vfl.arrays"] for m in crossed[::2] if m.metadata.message_type == MATCH]
    assert [list(query) for query in queries] == [["blinded"]] * 4
    models = out / "label-holder" / "store" / "models"
    assert sorted(path.parent.name for path in models.glob("*/manifest.json")) == [
        "default",
        "second",
    ]
    assert command(f"models {models.parent} --promote second") == 0
    run(out, action="evaluate", against="default")
    result = storage.load_json(models.parent / "predictions/second/train.json", "comparison")
    trained = storage.load_json(models / "second" / "metrics.json", "metrics")
    assert result["rows"] == trained["split"]["test"]
    assert result["scores"] == pytest.approx(trained["test"], abs=1e-4)
    assert result["against"].keys() == result["difference"].keys() == trained["test"].keys()


@pytest.mark.parametrize(
    ("config", "error"),
    [
        ({"model": "../../outside"}, "the run config: 'model' cannot be"),
        ({"dataset": "/etc/passwd"}, "the run config: 'dataset' cannot be"),
        ({"action": "predcit"}, "Did you mean 'predict'"),
        ({"dataset": "trian"}, "'labels' lists no data set 'trian'. Did you mean 'train'"),
        ({"against": "second"}, "'against' is only for"),
        ({"action": "predict"}, r"Add train = \"FILE\" under \[rows\]"),
    ],
)
def test_run_config_chooses_only_by_name(out, config, error):
    with pytest.raises(VflError, match=error):
        run(out, **config)


def test_a_partner_leaves_and_keeps_its_pin(out):
    run(out)
    file = out / "label-holder" / "label-holder.toml"
    node = LocalGrid(ClientApp(), 2).get_node_ids()[0]
    pins = f'[pins]\na = {node}\n"my shop" = 5\n'
    file.write_text(file.read_text().replace('"my shop",', "") + pins)
    crossed = run(out, model="alone", base="default")
    assert {message.metadata.message_type for message in crossed} == {HELLO, LOOKUP}
    manifest = storage.load_json(file.parent / "store/models/alone/manifest.json", "manifest")
    assert manifest["parties"] == ["a"]


def test_a_superlink_in_the_wrong_folder_is_told_so(out, monkeypatch):
    monkeypatch.delenv("FLWR_VFL_LABEL_HOLDER")
    with pytest.raises(VflError, match="Start the SuperLink in the folder that has"):
        run(out)


def test_a_party_reads_what_it_released_and_refused(out, capsys):
    party, holder = out / "parties/a/party.toml", out / "label-holder/label-holder.toml"
    assert command(f"log {party}") == 2
    holder.write_text(holder.read_text() + 'train = "../../labels.csv"\n')
    run(out)
    run(out, action="predict")
    run(out, action="predict")
    party.write_text('allow = "train"\n' + party.read_text())
    with pytest.raises(VflError, match="party 'a' refused"):
        run(out, action="predict")
    capsys.readouterr()
    assert command(f"log {party}") == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    manifest = storage.load_json(holder.parent / "store/models/default/manifest.json", "manifest")
    for end in (
        "2 predict train 120",
        f"{manifest['model'][:8]} sealed 1 60 1 0.0 4.58",
        f"{manifest['model'][:8]} predict 2 120 1 0.0 4.58",
        "A run asked to predict, and 'allow' is 'train'.",
    ):
        assert any(line.endswith(end) for line in lines), lines


def test_the_endpoint_keeps_its_token_private_and_checks_its_keys(out, monkeypatch):
    holder, tokens = out / "label-holder/label-holder.toml", []
    monkeypatch.setattr(
        "flwr_vfl.prediction.endpoint.server.run_endpoint", lambda *given: tokens.append(given[2])
    )
    for token in ("", "", "from the environment"):
        monkeypatch.setenv("FLWR_VFL_TOKEN", token)
        run(out, action="endpoint")
    file = holder.with_name("endpoint-token")
    assert tokens == [file.read_text().strip()] * 2 + ["from the environment"]
    assert (len(tokens[0]), file.stat().st_mode & 0o077) == (43, 0)
    holder.write_text(holder.read_text() + "[endpoint]\ndedline = 3\n")
    with pytest.raises(VflError, match="Did you mean 'deadline'"):
        run(out, action="endpoint")


def test_a_party_can_tighten_the_preset_that_was_written_for_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command(f"{NEW} --set party.privacy=moderate --set party.max_versions=50") == 0
    file = tmp_path / "out" / "parties" / "a" / "party.toml"
    file.write_text(file.read_text().replace("moderate", "strict"))
    party = load_party(file).party
    assert (party.noise, party.max_versions) == (PRESETS["strict"]["noise"], 50)


def test_a_scorecard_releases_one_version_and_its_bits_are_counted(tmp_path, monkeypatch, capsys):
    write(tables(60, ("a", "b")), tmp_path)
    monkeypatch.chdir(tmp_path)
    assert command(f"{NEW} --scorecard --set party.max_versions=1 {SETTINGS}") == 0
    party, holder = Path("out/parties/a/party.toml"), Path("out/label-holder/label-holder.toml")
    assert read_toml(party)["learner"] == "trees"
    assert "lightgbm" in party.with_name("requirements.txt").read_text()
    holder.write_text(holder.read_text() + 'train = "../../labels.csv"\n')
    monkeypatch.setenv("FLWR_VFL_LABEL_HOLDER", str(holder))
    run(tmp_path / "out")
    run(tmp_path / "out", action="predict")
    capsys.readouterr()
    assert command(f"log {party}") == 0
    assert "1 released version(s) reveal at most 4.58 bits" in capsys.readouterr().out


def test_a_party_that_turns_to_trees_is_told_what_to_install(out, monkeypatch):
    file = out / "parties" / "a" / "party.toml"
    assert "lightgbm" not in file.with_name("requirements.txt").read_text()
    file.write_text('learner = "trees"\n' + file.read_text())
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    with pytest.raises(VflError, match="party 'a' refused"):
        run(out)
    assert "pip install lightgbm" in (file.parent / "store" / "party.log").read_text()


def test_the_manual_gives_the_commands_that_new_prints_with_serve_first():
    printed = shell_blocks(instructions(["bank", "shop"], Gateway.at("vfl.example.org:8000")))
    manual = shell_blocks((Path(__file__).parents[2] / "docs/deployment.md").read_text())
    assert [block for block in manual if block in printed] == printed
    nodes = [block for block in printed if block.startswith("flower-supernode")]
    assert "--isolation process" in nodes[0]


@pytest.mark.parametrize("name", ["x" * 300, "red\x1b[31m\x07"], ids=["long", "control"])
@pytest.mark.parametrize("verb", ["train --out model", "check", "new --out new"])
def test_a_bad_name_is_refused_briefly_and_printably(out, capsys, verb, name):
    capsys.readouterr()
    assert command(f"{verb} --labels labels.csv --target y --party '{name}=a.csv'") == 2
    message = capsys.readouterr().err.strip()
    assert "cannot name a party" in message
    assert message.isprintable()
    assert len(message) < 300


def test_an_unknown_key_gets_no_far_fetched_suggestion(out, capsys):
    assert command(f"{NEW}2 --set calibrate=true") == 2
    assert "Did you mean" not in capsys.readouterr().err
