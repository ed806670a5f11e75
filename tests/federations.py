"""Small generated federations, and ways to look inside a run."""

import numpy as np
import pandas as pd

from flwr_vfl import Job
from flwr_vfl.simulation.parties import local_grid, party_node
from flwr_vfl.store import storage


def tables(rows=300, parties=("a", "b", "c"), seed=0, classes=2):
    """Return the keys of a job in which every party sees a noisy view of the class."""
    rng = np.random.default_rng(seed)
    ids = [f"{row:05d}" for row in range(rows)]
    label = rng.integers(classes, size=rows)
    frames = {}
    for name in parties:
        values = 1.5 * rng.normal(size=(classes, 4))[label] + rng.normal(size=(rows, 4))
        frames[name] = pd.DataFrame({"id": ids} | {f"x{i}": values[:, i] for i in range(4)})
    return {"labels": pd.DataFrame({"id": ids, "y": label}), "target": "y", "parties": frames}


def write(keys, folder):
    """Write a job's tables as CSV files, and return its keys with their paths."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, frame in {"labels": keys["labels"], **keys["parties"]}.items():
        frame.to_csv(folder / f"{name}.csv", index=False)
    parties = {name: folder / f"{name}.csv" for name in keys["parties"]}
    return keys | {"labels": folder / "labels.csv", "parties": parties}


def make_job(keys, out, **settings):
    return Job.parse({"out": out, "seed": 0, "rounds": 2} | keys | settings, "the test")


def grid_of(job, resident=True):
    return local_grid([party_node(job, name, resident=resident) for name in job.names])


def record(grid):
    """Return a list that gets every request and reply crossing `grid` from now on."""
    crossed, dispatch = [], grid.dispatch

    def tap(message, context):
        dispatch(message, context)
        crossed.extend([message, grid._replies[message.metadata.message_id]])

    grid.dispatch = tap
    return crossed


def party_weights(out, name):
    """Return the final weights in a party's store."""
    (path,) = (out / "parties" / name).glob("models/*/model.safetensors")
    return storage.unnest("weights", storage.load(path, "party model")[1])
