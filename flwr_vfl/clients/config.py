"""A deployed party's own config file, which its SuperNode's node config points to."""

from pathlib import Path

from flwr_vfl.clients.node import PartyNode
from flwr_vfl.clients.settings import Party
from flwr_vfl.clients.store import Store
from flwr_vfl.protocol.messages import Name
from flwr_vfl.settings import beside, local_encoders, read_toml


class PartyFile(Party):
    """The keys of ``party.toml``: a party's settings, its name, its store and its data sets."""

    name: Name
    store: Path
    data: str | dict[str, str]
    private_matching_only: bool = True


def load_party(path: Path) -> PartyNode:
    """Return the party that the file at `path` describes. Paths in it are relative to it."""
    party = PartyFile.parse(read_toml(path), str(path))
    data = {name: beside(path, file) for name, file in party.datasets.items()}
    store = Store(beside(path, party.store))
    changes = {"data": data, **local_encoders(path, dict(party))}
    return PartyNode(party.name, party.model_copy(update=changes), store)
