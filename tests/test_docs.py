"""The manual's snippets run, and its page of settings agrees with the code.

A page's Python blocks run in order, as one script in an empty folder. A block that needs more than
that, or takes long, has ``<!-- not run -->`` on the line above it, and only has to compile.
"""

import re
import tomllib
from pathlib import Path

import pytest

import flwr_vfl
from flwr_vfl import Job
from flwr_vfl.clients.config import PartyFile
from flwr_vfl.jobs.label_holder import LabelHolderFile
from flwr_vfl.strategies.settings import PredictionSettings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SETTINGS = (ROOT / "docs/settings.md").read_text(encoding="utf-8")


def snippets(page, language):
    """Yield each block, padded so that tracebacks give the page's lines, and whether to run it."""
    text = page.read_text(encoding="utf-8")
    for block in re.finditer(
        rf"^(<!-- not run -->\s*)?^```{language}\n(.*?)^```", text, re.M | re.S
    ):
        yield "\n" * text.count("\n", 0, block.start(2)) + block[2], not block[1]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(snippets(page, "python"))], ids=lambda page: page.name
)
def test_the_python_snippets_run(page, tmp_path, monkeypatch, quick):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for source, runs in snippets(page, "python"):
        code = compile(source, page, "exec")
        if runs:
            exec(code, names)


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
        (PredictionSettings, ("Reading a file", "Reaching the parties", "A prediction")),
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


def test_the_api_page_names_everything_public():
    page = (ROOT / "docs/python-api.md").read_text(encoding="utf-8")
    assert [name for name in flwr_vfl.__all__ if f"`{name}" not in page] == []
