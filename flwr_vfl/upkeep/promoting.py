"""Put a model into use, and go back to the one before."""

import os
from pathlib import Path

from flwr_vfl.errors import InputError
from flwr_vfl.store import storage
from flwr_vfl.store.layout import HolderStore, JobFolder
from flwr_vfl.store.promotions import Promotion, load_promotions, save_promotions
from flwr_vfl.upkeep.deleting import find_model
from flwr_vfl.upkeep.stores import StoredModel, Stores


def promote(stores: Stores, name: str) -> Promotion:
    """Promote the model with this name or id. For a simulation, `name` may be another's folder."""
    store, job = holder_store(stores), ""
    if stores.simulation and JobFolder(other := Path(name).expanduser()).server.is_dir():
        model = _only_model(Stores.at(other))
        is_own = other.resolve() == stores.simulation.resolve()
        job = "" if is_own else os.path.relpath(other.resolve(), store.resolve())
    else:
        model = find_model(stores, name)[0]
    if model.state != "finished" or model.at_party:
        state = "only a party's half" if model.at_party else model.state
        raise InputError(f"The model {model.title} is {state}. Promote a finished one.")
    with storage.locked(HolderStore(store).promotions_lock):
        promotions = load_promotions(store)
        if not promotions or promotions[-1].id != model.id:
            promotions.append(Promotion.now(model.name, model.id, job))
            save_promotions(store, promotions)
    return promotions[-1]


def roll_back(stores: Stores) -> tuple[Promotion, Promotion | None]:
    """Undo the last promotion. Return it, and the latest earlier one whose model is still there."""
    store = holder_store(stores)
    with storage.locked(HolderStore(store).promotions_lock):
        if not (promotions := load_promotions(store)):
            raise InputError(
                f"No model in {stores.root} is promoted, so there is nothing to roll back. Name "
                "the model to use with --promote."
            )
        undone = promotions.pop()
        while promotions and not promotions[-1].is_stored(store):
            promotions.pop()
        save_promotions(store, promotions)
    return undone, promotions[-1] if promotions else None


def holder_store(stores: Stores) -> Path:
    """Return the label holder's store among `stores`."""
    for side in stores.sides:
        if HolderStore(side).model_names() or HolderStore(side).promotions.exists():
            return side
    raise InputError(
        f"{stores.root} has no model of a label holder's, which alone chooses the model in use. "
        "Give its store, its label-holder.toml, or a simulation's folder."
    )


def _only_model(stores: Stores) -> StoredModel:
    for model in stores.models():
        if not model.at_party:
            return model
    raise InputError(f"{stores.root} holds no trained model. Give a folder that train wrote.")
