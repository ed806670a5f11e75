import json
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_the_lie_ruins_the_undefended_model_and_not_rvfr(cli):
    ran = cli("demo --out demo")
    assert ran.status == 0
    shares = {
        row.split()[0]: [float(share) for share in re.findall(r"([\d.]+)%", row)]
        for row in ran.rows
        if "%" in row
    }
    (honest, attacked, _), (defended, still, named) = shares["undefended"], shares["RVFR"]
    assert min(honest, defended) > 93
    assert attacked < 30
    assert min(still, named) > 88
    kept = json.loads(Path("demo/rvfr/metrics.json").read_text())
    assert round(100 * kept["test"]["accuracy"], 1) == defended

    again = cli("demo --out demo")
    assert again.status == 2
    assert "already holds" in again.err


def test_the_version_is_the_changelogs_latest(cli):
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    assert cli("--version").out.split() == ["flwr-vfl", re.search(r"^## (\S+)", changelog, re.M)[1]]
