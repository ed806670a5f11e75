"""What each party has been given about the labels, over all trainings of one store."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from flwr_vfl.errors import InputError
from flwr_vfl.model_settings import OWN_FEATURES
from flwr_vfl.privacy.accountant import DELTA, composed
from flwr_vfl.privacy.binned_response import EDGE_SHARE
from flwr_vfl.store import storage
from flwr_vfl.store.layout import HolderStore
from flwr_vfl.strategies.plan import TrainingPlan

_KIND = "privacy ledger"


def record_training(plan: TrainingPlan, parties: list[str]) -> None:
    """Write down that these parties are about to get a gradient. A second call changes nothing."""
    store, settings = _store(plan), plan.settings
    # A hook may mix rows, and a regression's flipped labels depend a little on all the others.
    epsilon = None if plan.pipeline.changes_gradients else settings.sums_epsilon
    edges = EDGE_SHARE * (settings.label_epsilon or 0) * plan.rows.task.is_regression
    entry = {
        "name": settings.model,
        "date": datetime.now(UTC).date().isoformat(),
        "gradient_epsilon": epsilon,
        "label_epsilon": settings.label_epsilon,
        "further_epsilon": edges,
    }
    with storage.locked(store.ledger_lock):
        ledger = read_ledger(store)
        for party in parties:
            if party != OWN_FEATURES:
                ledger.setdefault(party, {}).setdefault(plan.model, entry)
        storage.save_json(store.ledger, _KIND, {"parties": ledger})


def privacy_metrics(plan: TrainingPlan, bits: Mapping[str, float | None]) -> dict[str, Any]:
    """Return the ``privacy`` entry of the metrics, given each party's `bits` for a row."""
    ledger, parties = read_ledger(_store(plan)), {}
    for party in sorted(bits.keys() - {OWN_FEATURES}):
        entries = ledger.get(party, {}).values()
        epsilons = [entry["gradient_epsilon"] for entry in entries]
        further = sum(entry.get("further_epsilon", 0) for entry in entries)
        total = None if None in epsilons else round(composed(epsilons) + further, 3)
        parties[party] = {
            "bits_per_row": bits[party],
            "trainings": len(epsilons),
            "total_epsilon": total,
        }
    return {
        "gradient_epsilon": plan.settings.sums_epsilon,
        "delta": DELTA,
        "bits_per_row": {party: own["bits_per_row"] for party, own in parties.items()},
        "parties": parties,
    }


def _store(plan: TrainingPlan) -> HolderStore:
    return HolderStore(plan.folder.parents[1])


def read_ledger(store: HolderStore) -> dict[str, dict[str, Any]]:
    """Return the entries by party and model. Trainings before the ledger sent clear gradients."""
    if store.ledger.exists():
        return dict(storage.load_json(store.ledger, _KIND)["parties"])
    ledger: dict[str, dict[str, Any]] = {}
    for name in store.model_names():
        files = store.model(name)
        with suppress(InputError):
            if files.checkpoint.exists():
                fields = storage.load(files.checkpoint, "checkpoint")[0]
            else:
                fields = storage.load_json(files.manifest, "manifest")
            for party in {*fields.get("parties", fields["widths"])} - {OWN_FEATURES}:
                entry = {"name": name, "gradient_epsilon": None}
                ledger.setdefault(party, {})[fields["model"]] = entry
    return ledger
