"""A whole simulated job: the label holder's settings, every party's, and where to run."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from flwr.app import Context
from pydantic import PositiveFloat, PositiveInt, model_validator

from flwr_vfl.clients.settings import Party, PartySettings
from flwr_vfl.data.labels.reading import read_labels
from flwr_vfl.errors import InputError
from flwr_vfl.model_settings import DEFAULT_ROUNDS, StrategySettings, checked_parties
from flwr_vfl.protocol.messages import Matching
from flwr_vfl.randomness import derive_key
from flwr_vfl.schedules import SCHEDULES
from flwr_vfl.settings import beside, local_encoders, merged, read_toml
from flwr_vfl.simulation.digits import digits_job
from flwr_vfl.simulation.runtimes.ray_cluster import RayOptions
from flwr_vfl.store import storage
from flwr_vfl.store.layout import JobFolder
from flwr_vfl.store.sources import content_digest
from flwr_vfl.strategies.rows import JobRows
from flwr_vfl.strategies.vertical import VerticalStrategy

# What the label holder sets for itself also holds for the parties it simulates, unless they differ.
_LIMITS = ("max_rows", "max_columns", "max_cell_length", "max_megabytes", "max_pixels")
INHERITED = ("id", "normalize_ids", "device", "precision", "learner", "until", *_LIMITS)


class Job(StrategySettings, RayOptions):
    """The keys of a job file, which are also the arguments of `flwr_vfl.train`.

    ``docs/settings.md`` describes each. `party` holds defaults for all of `parties`.
    """

    labels: Any
    party: PartySettings = PartySettings()
    parties: dict[str, Party]
    out: Path
    runtime: Literal["local", "ray"] = "local"
    seed: int | None = None
    rounds: PositiveInt = DEFAULT_ROUNDS
    timeout: PositiveFloat = 3600
    matching: Matching = "plain"

    @model_validator(mode="before")
    @classmethod
    def _spread_defaults(cls, values: Any) -> Any:
        values = _given(values)
        if isinstance(values, dict) and isinstance(values.get("base"), os.PathLike):
            values["base"] = os.fspath(values["base"])
        if not isinstance(values, dict) or not isinstance(values.get("parties"), Mapping):
            return values
        defaults = {key: values[key] for key in INHERITED if key in values}
        if isinstance(common := _given(values.get("party", {})), dict):
            defaults |= common
        parties = {name: defaults | as_party_keys(p) for name, p in values["parties"].items()}
        if values.get("scorecard") is True:
            for keys in parties.values():
                keys.setdefault("learner", "bottom" if "bottom" in keys else "trees")
        if any(keys.get("monotone") for keys in (values, *parties.values())):
            # No other head keeps a prediction monotone in a party's score.
            values = {"head": "additive"} | values
        schedule = SCHEDULES.get(str(values.get("schedule")))
        if schedule and not schedule.sends_scores:
            # One user owns every side, so choosing such a schedule is the parties' consent.
            parties = {name: {"levels": "off"} | keys for name, keys in parties.items()}
        return values | {"parties": parties}

    @classmethod
    def load(cls, path: str | Path, **overrides: Any) -> Self:
        """Read a job file. Relative paths in it are relative to the file."""
        path = Path(path).expanduser()
        values = _given(read_toml(path))

        def anchor(value: Any) -> Path:
            if not isinstance(value, str):
                raise InputError(f"{path}: {value!r:.60} is not a path. Give one, in quotes.")
            return beside(path, value)

        def own_keys(party: Any) -> dict[str, Any]:
            keys = as_party_keys(party)
            keys |= local_encoders(path, keys)
            if isinstance(data := keys.get("data"), Mapping):
                keys["data"] = {name: anchor(file) for name, file in data.items()}
            elif data is not None:
                keys["data"] = anchor(data)
            # An override for all parties outranks what the file says of one.
            return {key: value for key, value in keys.items() if key not in for_all}

        for_all = as_party_keys(overrides.get("party", {}))
        values |= {key: anchor(values[key]) for key in ("labels", "out", "base") if key in values}
        values |= local_encoders(path, values)
        if isinstance(common := values.get("party"), dict):
            common |= local_encoders(path, _given(common))
        if isinstance(values.get("parties"), Mapping):
            values["parties"] = {name: own_keys(p) for name, p in values["parties"].items()}
        return cls.parse(merged(values, _given(overrides)), str(path))

    @classmethod
    def from_context(cls, context: Context, nodes: int, **settings: Any) -> Self:
        """Return the job of a simulated ``flwr run`` on `nodes` nodes.

        The run config's ``job`` names a job file; without one the job is scikit-learn's digits,
        cut into one part per node. Its other keys that are not empty override `settings`,
        which override the job's.
        """
        overrides = _given(settings | {k: v for k, v in context.run_config.items() if v != ""})
        if path := overrides.pop("job", None):
            job = cls.load(path, **overrides)
        else:
            home = Path(os.environ.get("FLWR_HOME", "~/.flwr")).expanduser()
            values = digits_job(nodes) | {"out": home / "vfl" / str(context.run_id)}
            job = cls.parse(values | overrides, "the run config")
        if nodes < len(job.parties):
            raise InputError(
                f"The job has {len(job.parties)} parties and the simulation {nodes} nodes. Add "
                f'--federation-config "num-supernodes={len(job.parties)}".'
            )
        return job

    @property
    def names(self) -> list[str]:
        """The parties' names, in the order of the simulation's partitions."""
        return checked_parties(list(self.parties), self)


def secret_of(job: Job, *side: str) -> bytes | None:
    """Return the secret that `seed` gives one side. Without a seed, each draws its own."""
    return None if job.seed is None else derive_key(str(job.seed).encode(), *side)


def strategy_of(job: Job) -> VerticalStrategy:
    """Return the label holder's strategy, whose store is ``out/server``."""
    for name, party in job.parties.items():
        job.check_monotone(party, name)
    store, secret = JobFolder(job.out).holder, secret_of(job, "server")
    # A job with a base goes on with that one's secrets.
    if secret is not None and not job.base and storage.keep_secret(store.secret, secret) != secret:
        raise InputError(
            f"{job.out} holds a training with another seed. Use that seed to resume it, or "
            "choose another folder."
        )
    settings = {name: getattr(job, name) for name in StrategySettings.model_fields}
    return VerticalStrategy(labels=job.labels, parties=job.names, store=store.folder, **settings)


def rows_of(job: Job) -> JobRows:
    """Return the labelled rows of a seeded job, split as its training splits them."""
    secret = secret_of(job, "server")
    assert secret is not None, "without a seed, the split is drawn when the training starts"
    return JobRows(read_labels(job.labels, job), job, secret)


def leak_note(job: Job, name: str) -> str | None:
    """Return a warning if a party reads the labels file, as a loop over a folder arranges."""
    party, labels = job.parties[name], _locate(job.labels)
    ignored = all(party.columns.get(column) == "ignore" for column in job.target_columns)
    if ignored or not labels or labels != _locate(party.datasets.get(job.dataset)):
        return None
    return (
        f"The party '{name}' reads the labels file, so the target is among its features and "
        "the scores mean nothing. Leave that party out."
    )


def describe(job: Job) -> dict[str, Any]:
    """Return the job and its files' digests as JSON. Data that was passed in memory is null."""
    parties = {
        name: party.stored() | {"data": _locate(party.datasets.get(job.dataset))}
        for name, party in job.parties.items()
    }
    rest = job.model_dump(mode="json", exclude={"labels", "party", "parties", "out"})
    files = [_locate(job.labels), *(party["data"] for party in parties.values())]
    digests = {file: content_digest(Path(file)) for file in files if file}
    return rest | {"labels": files[0], "parties": parties, "sha256": digests}


def changed_files(folder: Path) -> list[str]:
    """Return the files of the job in `folder` that are there, but not as they were trained on."""
    digests = storage.load_json(JobFolder(folder).job, "job").get("sha256", {})
    return [f for f, then in digests.items() if content_digest(Path(f)) not in (then, None)]


def as_party_keys(party: Any) -> dict[str, Any]:
    """Return the keys that were given for a party: as a `Party`, a table of keys, or bare data."""
    keys = _given(party)
    return keys if isinstance(keys, dict) else {"data": party}


def _locate(source: Any) -> str | None:
    is_path = isinstance(source, str | os.PathLike)
    return str(Path(source).expanduser().resolve()) if is_path else None


def _given(values: Any) -> Any:
    if isinstance(values, PartySettings):
        return {name: getattr(values, name) for name in values.model_fields_set}
    if isinstance(values, Mapping):
        return {str(key).replace("-", "_"): value for key, value in values.items()}
    return values
