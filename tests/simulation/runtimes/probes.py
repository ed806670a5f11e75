"""A party hook that writes down where it runs."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from flwr_vfl import PartyHook


@dataclass
class Whereabouts(PartyHook):
    folder: str

    def on_release(self, embeddings, context):
        import ray

        runtime = ray.get_runtime_context()
        seen = {
            "node": runtime.get_node_id(),
            "address": ray.util.get_node_ip_address(),
            "assigned": runtime.get_assigned_resources(),
            "bookings": [group["bundles"] for group in ray.util.placement_group_table().values()],
        }
        seen["environment"] = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(("RAY_", "FLWR_", "CUDA_")) or name == "HOME"
        }
        Path(self.folder, f"actor-{os.getpid()}.json").write_text(json.dumps(seen))
        return embeddings


def hook(folder):
    return {
        "use": "tests.simulation.runtimes.probes:Whereabouts",
        "settings": {"folder": str(folder)},
    }


def actors(folder):
    """Return what each actor that answered wrote down."""
    return [json.loads(path.read_text()) for path in folder.glob("actor-*.json")]
