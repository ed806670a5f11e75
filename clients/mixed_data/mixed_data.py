"""Find a machine's fault from a help desk's notes, a camera's images and a sensor's event log.

The data is made up. The camera's owner lies about every test row, and the other two outvote it.
Run it with ``flwr run clients/mixed_data --federation-config num-supernodes=3``.
"""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from flwr.app import Context
from PIL import Image, ImageDraw

from flwr_vfl import Job, simulated_party_app, simulated_server_app
from flwr_vfl.attacks import SignFlip

MACHINES = 1200
UNTIL = pd.Timestamp("2025-06-01")
# For each fault: what callers say, where the camera sees a mark, and the sensor's usual alarm.
FAULTS = {
    "bearing": (["it grinds", "a loud rattle", "squeals when starting"], (0.25, 0.25), "vibration"),
    "seal": (["oil on the floor", "it drips", "a puddle underneath"], (0.75, 0.4), "pressure"),
    "wiring": (["smells burnt", "the fuse blows", "sparks at the plug"], (0.4, 0.75), "current"),
}


def write_data(folder: Path) -> None:
    """Write each party's data as it would hold it, and last the labels."""
    rng, notes, events = np.random.default_rng(0), [], []
    ids, faults = [f"M{n:04}" for n in range(MACHINES)], rng.choice(list(FAULTS), MACHINES)
    (folder / "camera").mkdir(parents=True, exist_ok=True)
    for id_, fault in zip(ids, faults, strict=True):
        complaints, place, alarm = FAULTS[fault]
        notes.append(f"Caller in hall {rng.integers(1, 400)} reports: {rng.choice(complaints)}.")
        side = int(rng.integers(16, 25))
        image = Image.fromarray(rng.integers(90, 160, (side, side), np.uint8))
        ImageDraw.Draw(image).circle(tuple(side * rng.normal(place, 0.05)), side / 6, fill=0)
        image.save(folder / "camera" / f"{id_}.{rng.choice(['png', 'jpg'])}")
        for hours in rng.integers(-2000, 200, rng.integers(8, 16)):
            usual = alarm if rng.random() < 0.7 else FAULTS[rng.choice(list(FAULTS))][2]
            events.append((id_, UNTIL + pd.Timedelta(hours=hours), usual))
    pd.DataFrame({"id": ids, "note": notes}).to_csv(folder / "desk.csv", index=False)
    pd.DataFrame(events, columns=["id", "at", "alarm"]).to_csv(folder / "sensor.csv", index=False)
    pd.DataFrame({"id": ids, "fault": faults}).to_csv(folder / "labels.csv", index=False)


def job(context: Context, nodes: int) -> Job:
    """Return the job. The ServerApp asks first, so the data is written before any party reads."""
    folder = Path(os.environ.get("FLWR_HOME", "~/.flwr")).expanduser() / "vfl" / "mixed-data"
    if not (folder / "labels.csv").exists():
        write_data(folder)
    parties = {
        "desk": folder / "desk.csv",
        "camera": {"data": folder / "camera", "hooks": [SignFlip()]},
        "sensor": {"data": folder / "sensor.csv", "time": "at", "until": UNTIL},
    }
    labels = folder / "labels.csv"
    return Job.from_context(context, nodes, labels=labels, target="fault", parties=parties)


server = simulated_server_app(job)
client = simulated_party_app(job)
