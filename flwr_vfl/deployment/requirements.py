"""The libraries that a party needs: no Ray, no CUDA, and nothing that only a label holder uses."""

import re
from importlib.metadata import requires

from flwr_vfl.clients.settings import PartySettings
from flwr_vfl.flower import party_requirement

_ALWAYS = (
    *("torch", "numpy", "pyarrow", "openpyxl", "beautifulsoup4", "safetensors", "filelock"),
    *("pynacl", "voprf", "pydantic", "httpx", "typer", "rich", "lazy-loader"),
    *("scipy", "scikit-learn", "pillow", "tenseal"),
)
_HEADER = "# All that this party needs beside flwr_vfl itself. Add what its own modules import.\n"


def party_requirements(party: PartySettings) -> str:
    """Return a requirements file, with a Flower that serves and flwr_vfl's own bounds."""
    names = [
        *_ALWAYS,
        *["torchvision"] * (party.bottom.use == "resnet"),
        *["lightgbm"] * party.has_trees,
        *["sentence-transformers"] * bool(party.text_encoder),
        *["timm"] * bool(party.image_encoder),
    ]
    # A requirement of an extra ends in a marker, which would switch it off here.
    declared = (line.partition(";")[0] for line in requires("flwr-vfl") or ())
    bounded = {re.split(r"[^\w-]", line)[0]: line for line in declared}
    lines = [party_requirement(), *(bounded.get(name, name) for name in names)]
    return _HEADER + "".join(f"{line}\n" for line in lines)
