"""Look up, on a party's own machine, what its columns contributed to its score of some ids."""

from collections.abc import Sequence
from pathlib import Path

import torch

from flwr_vfl.clients.config import load_party
from flwr_vfl.clients.dataset import Dataset
from flwr_vfl.clients.model import PartyModel, Record, newest_model
from flwr_vfl.clients.reasons import column_contributions
from flwr_vfl.clients.settings import Party, beyond_preset
from flwr_vfl.clients.store import Store
from flwr_vfl.data.features.preprocessing import Preprocessor
from flwr_vfl.data.ids import normalize_id
from flwr_vfl.errors import InputError


def explain_own_rows(
    path: Path, ids: Sequence[str], data: Path | None, model: str | None
) -> dict[str, dict[str, float]]:
    """Return for each id its columns' contributions, largest first. Nothing is released or logged.

    Parameters
    ----------
    path : Path
        A ``party.toml`` or a party's store.
    data : Path, optional
        The file with the ids. By default, the first of the party's data sets that has them.
    model : str, optional
        The beginning of the model's id. By default, the newest model.
    """
    node = load_party(path) if path.is_file() else None
    store = node.store if node else Store(path)
    if (folder := newest_model(store.folder, model or "")) is None:
        which = f" whose id begins with {model!r:.40}" if model else ""
        raise InputError(f"{store.folder} holds no finished model{which}. Give a party's store.")
    if node is None and data is None:
        raise InputError("A store does not say where its rows are. Give their file with --data.")
    record, tensors = Record.load(folder)
    party = node.party if node else Party.parse(beyond_preset(record.settings) | {"data": data}, "")
    party = party.model_copy(update={"data": data} if data else {})
    own = PartyModel(record, party, store)
    own.load_final(tensors)
    found: dict[str, dict[str, float]] = {}
    for name in party.datasets:
        wanted = [id_ for id_ in dict.fromkeys(ids) if id_ not in found]
        keys = [normalize_id(id_) for id_ in wanted] if party.normalize_ids else wanted
        if not wanted:
            break
        held, table = Dataset(record.party, party, name).select(keys)
        inputs = Preprocessor.from_state(record.preprocessing).transform(table)
        parts = column_contributions(own, torch.from_numpy(inputs))
        for row, id_ in enumerate(id_ for id_, has in zip(wanted, held, strict=True) if has):
            pairs = ((column, float(part[row])) for column, part in parts.items())
            found[id_] = dict(sorted(pairs, key=lambda pair: -abs(pair[1])))
    for id_ in set(ids) - set(found):
        raise InputError(f"The party has no row with the id {id_!r:.80}. Check how it is written.")
    return found
