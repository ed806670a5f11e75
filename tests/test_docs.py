"""The manual's snippets run, and its page of settings agrees with the code.

A page's Python blocks run in order, as one script in an empty folder. A block that needs more than
that, or takes long, has ``<!-- not run -->`` on the line above it, and only has to compile. One
marked ``<!-- needs MODULE -->`` runs where that module is installed. The tutorial has a test
of its own.
"""

import importlib.util
import re
import tomllib
from pathlib import Path

import pytest
from flwr.app import Context, RecordDict

import flwr_vfl
from flwr_vfl import Job, defenses
from flwr_vfl.clients.config import PartyFile
from flwr_vfl.deployment.label_holder import LabelHolderFile
from flwr_vfl.prediction.settings import PredictionSettings
from flwr_vfl.simulation.runtimes.local import LocalGrid
from flwr_vfl.store import storage
from tests.federations import tables, write

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
API, TUTORIAL = ROOT / "docs/python-api.md", ROOT / "docs/tutorial.md"
SETTINGS = (ROOT / "docs/settings.md").read_text(encoding="utf-8")


def snippets(page, language):
    """Yield each block, padded so that tracebacks give the page's lines, and whether to run it."""
    text = page.read_text(encoding="utf-8")
    pattern = rf"^(?:<!-- (not run|needs (\w+)) -->\s*)?^```{language}\n(.*?)^```"
    for block in re.finditer(pattern, text, re.M | re.S):
        runs = bool(importlib.util.find_spec(block[2])) if block[2] else not block[1]
        yield "\n" * text.count("\n", 0, block.start(3)) + block[3], runs


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(snippets(page, "python")) and page != TUTORIAL],
    ids=lambda page: page.name,
)
def test_the_python_snippets_run(page, tmp_path, monkeypatch, quick):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for source, runs in snippets(page, "python"):
        code = compile(source, page, "exec")
        if runs:
            exec(code, names)


@pytest.mark.slow
def test_the_manuals_flower_apps_train_together(tmp_path, monkeypatch, quick):
    monkeypatch.chdir(tmp_path)
    # Encryption changes no number, and the tutorial's app runs with it.
    monkeypatch.setattr("flwr_vfl.schedules.plan.ScheduleSettings.encrypts", False)
    names = {}
    for source, _ in snippets(API, "python"):
        if "App()" in source:
            exec(compile(source, API, "exec"), names)
    files = [tmp_path / f"{name}.toml" for name in write(tables(), tmp_path)["parties"]]
    for file in files:
        file.write_text(f'name = "{file.stem}"\ndata = "{file.stem}.csv"\nstore = "{file.stem}"')

    def client(message, node):
        config = {"vfl-party": str(files[node.node_config["partition-id"]])}
        return names["client"](message, Context(0, node.node_id, config, node.state, {}))

    names["server"](LocalGrid(client, len(files)), Context(0, 0, {}, RecordDict(), {}))
    metrics = storage.load_json(tmp_path / "server-store/models/default/metrics.json", "metrics")
    assert metrics["test"]["auc"] > 0.9
    assert len((tmp_path / "scored.csv").read_text().splitlines()) == 301


def anchors(page):
    text = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)
    titles = re.findall(r"^#+ (.+)", text, re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^) ]+)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize(("text", "lines"), [("(Hook):", 40), ("def test_", 15)])
def test_the_manuals_own_defence_and_its_test_stay_short(text, lines):
    (source,) = (source for source, _ in snippets(TUTORIAL, "python") if text in source)
    assert len(source.strip().splitlines()) < lines


def test_the_job_file_on_the_settings_page_is_valid():
    (source, _), *_ = snippets(ROOT / "docs/settings.md", "toml")
    assert len(Job.parse(tomllib.loads(source), "the page").names) > 1


def documented(*headings):
    """Return the default that the tables under these headings give for each key."""
    sections = dict(re.findall(r"^## ([^\n]+)\n(.*?)(?=^## |\Z)", SETTINGS, re.M | re.S))
    rows = (re.findall(r"^\| `(\w+)` \| ?(.*?) \|", sections[name], re.M) for name in headings)
    return {key: default for table in rows for key, default in table}


HOLDER = ("Reading a file", "The label holder", "Reaching the parties")


@pytest.mark.parametrize(
    ("settings", "headings"),
    [
        (Job, (*HOLDER, "A job")),
        (flwr_vfl.Party, ("Reading a file", "A party")),
        (
            PredictionSettings,
            ("Reading a file", "Reaching the parties", "A prediction", "Live scoring"),
        ),
        (LabelHolderFile, (*HOLDER, "label-holder.toml")),
        (PartyFile, ("Reading a file", "A party", "party.toml")),
    ],
)
def test_the_settings_page_has_every_key_with_its_default(settings, headings):
    page = documented(*headings)
    assert set(page) == set(settings.model_fields)
    for key, field in settings.model_fields.items():
        default = field.get_default(call_default_factory=True)
        if field.is_required():
            assert page[key] == "required", key
        elif page[key].startswith("`"):
            written = tomllib.loads(f"value = {page[key].split('`')[1]}")["value"]
            assert written == getattr(default, "use", default), key
        else:
            assert default in (None, (), {}) or key == "party", key


@pytest.mark.parametrize(
    ("module", "page"),
    [
        ("flwr_vfl", API),
        ("flwr_vfl.defenses", API),
        ("flwr_vfl.testing", API),
        ("flwr_vfl.privacy", API),
        ("flwr_vfl.attacks", ROOT / "docs/robustness.md"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_every_public_name_is_documented(module, page):
    text, names = page.read_text(encoding="utf-8"), importlib.import_module(module).__all__
    assert [name for name in names if not re.search(rf"`{name}\b", text)] == []


@pytest.mark.parametrize("name", defenses.__all__)
def test_the_api_page_gives_each_defence_with_its_defaults(name):
    signature = repr(getattr(defenses, name)()).replace("'", '"')
    assert f"| `{signature}` |" in API.read_text(encoding="utf-8")
