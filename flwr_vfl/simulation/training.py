"""Train a job on this machine, or on Ray."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp import Grid
from pydantic_core import to_json

from flwr_vfl.clients.model import Record
from flwr_vfl.data.labels.reading import read_labels
from flwr_vfl.data.mismatches import explain_mismatch
from flwr_vfl.errors import InputError, PartyError, explain_memory
from flwr_vfl.prediction.model import Manifest
from flwr_vfl.simulation.job import Job, describe, leak_note, strategy_of
from flwr_vfl.simulation.parties import (
    local_grid,
    own_logs,
    party_node,
    party_store,
    read_party,
    simulated_party_app,
)
from flwr_vfl.simulation.runtimes.local import LocalGrid
from flwr_vfl.simulation.runtimes.ray_simulation import ray_grid
from flwr_vfl.store import storage
from flwr_vfl.store.layout import JobFolder
from flwr_vfl.strategies.base_model import base_files
from flwr_vfl.strategies.setup import NoMatchError

EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]

_WORTH_EXPLAINING = 0.01


def train(
    *,
    labels: object,
    target: Any,
    parties: Mapping[str, object],
    out: str | Path,
    evaluate_fn: EvaluateFn | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train a model with every side simulated, and return its metrics.

    Parameters
    ----------
    labels
        A path, DataFrame or array with the ids, the target and any features of the label holder.
    target : str or sequence of str
        The column to predict, or several for a regression.
    parties : mapping
        By name, each party's data, or a `Party` with its data and its own settings.
    out : path
        The folder for the model. An unfinished training in it is resumed.
    evaluate_fn : callable, optional
        As for `VerticalStrategy.start`. What it returns is listed under ``evaluations``.
    **settings
        Any other key of a job, as in ``docs/settings.md``.

    Raises
    ------
    VflError
        With the cause and the fix, if a file or a setting cannot be used.
    """
    given = {"labels": labels, "target": target, "parties": parties, "out": out}
    return run_job(Job.parse(given | settings, "train()"), evaluate_fn=evaluate_fn)


def run_job(
    job: Job, grid: Grid | None = None, evaluate_fn: EvaluateFn | None = None
) -> dict[str, Any]:
    """Train `job`, write ``metrics.json`` and ``job.json``, and return the metrics."""
    job = job.model_copy(update={"out": job.out.expanduser().absolute()})
    if job.base:
        job = job.model_copy(update={"base": str(Path(job.base).expanduser().absolute())})
    stores = {name: party_store(job.out, name) for name in job.names}

    def write_reports() -> None:
        metrics = strategy.metrics
        notes = (f"{name}: {e['text']}" for name in stores for e in stores[name].read_log("note"))
        metrics["notes"] = [*dict.fromkeys(notes), *_near_misses(job, metrics), *metrics["notes"]]
        metrics["notes"] += [note for name in job.names if (note := leak_note(job, name))]
        storage.save_json(
            JobFolder(job.out).job, "job", describe(job), private=job.seed is not None
        )
        storage.save_json(JobFolder(job.out).metrics, "metrics", metrics)

    with explain_memory(), _output_folder(job), own_logs(stores):
        if job.base and not JobFolder(job.out).holder.model(job.model).checkpoint.exists():
            _copy_from_base(job, JobFolder(Path(job.base)))
        strategy = strategy_of(job)
        is_here = grid is None or isinstance(grid, LocalGrid)
        encrypts = job.matching != "plain" or not is_here
        strategy.settings = strategy.settings.simulated(encrypts=encrypts)
        strategy.after_saving = write_reports
        try:
            with _grid_of(job) if grid is None else nullcontext(grid) as parties:
                result = strategy.start(
                    parties, None, job.rounds, job.timeout, evaluate_fn=evaluate_fn
                )
        except NoMatchError as error:
            raise _no_match(job, error) from None
        if evaluations := result.evaluate_metrics_serverapp:
            entries = [{"round": number, **scores} for number, scores in evaluations.items()]
            # JSON has no NaN, and this way the file and the result stay equal.
            strategy.metrics["evaluations"] = json.loads(to_json(entries, inf_nan_mode="null"))
            storage.save_json(JobFolder(job.out).metrics, "metrics", strategy.metrics)
    return strategy.metrics


def _copy_from_base(job: Job, base: JobFolder) -> None:
    """Give the job the label holder's secret and ledger, and the stores of the parties it keeps."""
    out = JobFolder(job.out)
    parties = Manifest.load(base_files(out.server, str(base.folder)).folder).weights
    for file in filter(Path.exists, (base.holder.secret, base.holder.ledger)):
        storage.write_bytes(out.server / file.name, file.read_bytes())
    for name in parties.keys() & job.parties.keys():
        if not base.party(name).folder.is_dir():
            raise InputError(f"{base.folder} lacks the party '{name}'. Restore its folder.")
        passing = shutil.ignore_patterns(".*", base.party(name).tables.name)
        shutil.copytree(
            base.party(name).folder, out.party(name).folder, ignore=passing, dirs_exist_ok=True
        )


def _grid_of(job: Job) -> AbstractContextManager[Grid]:
    if job.runtime == "ray":
        app = simulated_party_app(lambda context, nodes: job)
        return ray_grid(app, len(job.names), job, job.out)
    return nullcontext(local_grid([party_node(job, name, resident=True) for name in job.names]))


@contextmanager
def _output_folder(job: Job) -> Iterator[None]:
    """Lock a folder that has no model, and leave no trace of a run that has nothing to resume."""
    out, files = job.out, JobFolder(job.out)
    model = files.holder.model(job.model)
    try:
        new_folders = [path for path in (out, *out.parents) if not path.exists()]
    except OSError as error:
        raise InputError(f"Cannot use {out}: {error.strerror}. Choose another folder.") from None
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Choose a folder for the output.")
    lock = files.lock
    if not lock.exists():
        _check_folder(job)  # Before the lock too, so that a refusal leaves no file behind.
    with storage.locked(lock, f"Another training is writing {out}. Choose another folder."):
        _check_folder(job)
        new_stores = [path for path in (files.server, files.parties) if not path.exists()]
        try:
            yield
        except BaseException:
            if not model.checkpoint.exists() and not model.is_finished:
                for path in new_stores:
                    shutil.rmtree(path, ignore_errors=True)
                with suppress(OSError):
                    lock.unlink()
                    for path in new_folders:
                        path.rmdir()
            raise


def _check_folder(job: Job) -> None:
    """Refuse an output folder that has a model, or a training that this job cannot resume."""
    out, files = job.out, JobFolder(job.out)
    model = files.holder.model(job.model)
    if model.checkpoint.exists():
        _check_parties_unchanged(job, storage.load(model.checkpoint, "checkpoint")[0]["model"])
    elif model.is_finished or files.metrics.exists():
        raise InputError(f"{out} already holds a model. Choose another folder, or remove it.")
    elif files.job.exists():
        raise InputError(f"{out} has a job.json that would be replaced. Choose another folder.")


def _check_parties_unchanged(job: Job, model: str) -> None:
    """Refuse to resume if a party would go on under its old settings in place of the job's."""
    for name, party in job.parties.items():
        files = JobFolder(job.out).party(name).model(model)
        if not files.weights.exists():
            continue
        kept = party.for_model(Record.load(files.folder)[0].settings).stored()
        if "levels" not in party.model_fields_set:
            kept["levels"] = party.levels  # The default is for new models.
        if party.is_auto and kept["learner"]["use"] == "bottom":
            kept["learner"] = party.stored()["learner"]
        if changed := [key for key, value in party.stored().items() if kept[key] != value]:
            raise InputError(
                f"{job.out} holds an unfinished training in which the party '{name}' has other "
                f"settings ({', '.join(changed)}). Restore them, or choose another folder."
            )


def _explain(job: Job, name: str) -> tuple[str, str | None]:
    """Return the name of a party's file, and why its ids nearly match, if they do."""
    table = read_party(job, name)
    return table.name, explain_mismatch(read_labels(job.labels, job).table, table)


def _no_match(job: Job, error: NoMatchError) -> PartyError:
    file, why = _explain(job, error.party)
    message = f"{error.finding} {why}" if why else str(error)
    return PartyError(f"{file}: {message}", error.party, error.code)


def _near_misses(job: Job, metrics: Mapping[str, Any]) -> list[str]:
    labelled = metrics["rows"] + metrics["rows_held_by_nobody"]
    notes = []
    for name in job.names:
        counts = metrics["parties"].get(name)
        unmatched = min(counts["dropped"], labelled - counts["matched"]) if counts else 0
        if unmatched >= _WORTH_EXPLAINING * labelled and (why := _explain(job, name)[1]):
            notes.append(f"{name}: {why}")
    return notes
