"""A small job whose ids are easy to search for, and ways to stop it or look inside it."""

import pytest

from flwr_vfl.simulation.training import run_job
from tests.federations import grid_of, make_job, tables

KEYS = tables(120, ("a", "b"))
for frame in (KEYS["labels"], *KEYS["parties"].values()):
    frame["id"] = "person-" + frame["id"]
# In another order than the labels, so that a position is not an id.
KEYS["parties"]["b"] = KEYS["parties"]["b"][::-1].reset_index(drop=True)
# Without levels a score is one person's alone, and can be searched for.
SETTINGS = {"seed": 0, "party": {"levels": "off"}, "defense": "none", "model": "churn 2031"}


def files(folder):
    """Return the content of every file but the locks."""
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def train_with(out, meddle, parties_at=None):
    """Train with parties that keep everything on disk, and call a function after ``Start``."""
    job = make_job(KEYS, out, **SETTINGS)
    grid = grid_of(job.model_copy(update={"out": parties_at or out}), resident=False)
    return run_job(job, grid, lambda number, _: meddle() if number == 0 else None)


def interrupted(out, parties_at=None):
    def stop():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_with(out, stop, parties_at)
