"""Choose the parts of an audit that a folder allows, and write them as JSON and as one page."""

from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from flwr_vfl import storage
from flwr_vfl.audit import privacy
from flwr_vfl.audit.backdoors import audit_backdoors
from flwr_vfl.audit.contributions import audit_contributions
from flwr_vfl.audit.robustness import audit_robustness
from flwr_vfl.audit.scorecard import audit_scorecard
from flwr_vfl.audit.section import Section, Verdict, render
from flwr_vfl.clients.config import load_party
from flwr_vfl.devices import DeviceName
from flwr_vfl.errors import InputError
from flwr_vfl.jobs.job import changed_files
from flwr_vfl.settings import Settings, suggest
from flwr_vfl.strategies.frozen import Embedded
from flwr_vfl.strategies.model import ServerModel, model_folder

_SERVER_ALONE = (
    "This is the label holder's folder alone, so backdoors and privacy were not tested. Each party "
    "can audit its own privacy, with: flwr-vfl audit party.toml"
)


class AuditSettings(Settings):
    """What to audit.

    Attributes
    ----------
    model : str, optional
        Which one, in a label holder's store that has several.
    data : Path, optional
        The party's file, when the folder is a party's store.
    """

    only: Literal["robustness", "privacy"] | None = None
    model: str | None = None
    data: Path | None = None
    device: DeviceName = "auto"


def audit(path: Path, settings: AuditSettings) -> tuple[Path, list[Verdict]]:
    """Write ``audit.json`` and ``report.html``, and return the page's path and the verdicts.

    `path` is a local job's folder, a label holder's store, a party's store or a ``party.toml``.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the folder that train wrote.")
    folder = path
    if path.is_file() and path.suffix != ".toml":
        raise InputError(f"{path} is a file. Give the folder that train wrote, or a party.toml.")
    if path.is_file() and settings.data:
        raise InputError(f"{path} names the party's file itself. Leave --data out.")
    if (path.is_file() or settings.data) and (settings.model or settings.only == "robustness"):
        raise InputError(
            "A party audits only the privacy of its newest model. Leave --model and --only out."
        )
    if path.is_file():
        folder, sections = (
            load_party(path).store.folder,
            [privacy.audit_party(path, settings.device)],
        )
    elif settings.data is not None:
        sections = [privacy.audit_party_store(path, settings.data, settings.device)]
    else:
        sections = list(_model_sections(path, settings))
        sections[0].verdicts[:0] = _changes(path)
    return _write(folder, sections), [verdict for part in sections for verdict in part.verdicts]


def _model_sections(folder: Path, settings: AuditSettings) -> Iterator[Section]:
    store = folder / "server" if (folder / "server").is_dir() else folder
    own, is_job = _model_folder(store, settings.model), (folder / "job.json").exists()
    if settings.only == "privacy" and not is_job:
        raise InputError(f"{folder} has no job.json. {_SERVER_ALONE}")
    if settings.only != "privacy":
        model = ServerModel.load(own, {"device": settings.device})
        data = Embedded.load_sample(own, model.tensors["baseline"].device)
        robustness = audit_robustness(model, data)
        robustness.verdicts += [] if is_job else [Verdict("caution", _SERVER_ALONE)]
        yield robustness
        if model.additive:
            yield audit_scorecard(model, data)
        if is_job and not model.task.is_regression:
            yield audit_backdoors(folder, model.settings)
        yield audit_contributions(model, data)
    if settings.only != "robustness" and is_job:
        yield privacy.audit_privacy(folder, settings.device)


def _changes(folder: Path) -> list[Verdict]:
    files = changed_files(folder) if (folder / "job.json").exists() else []
    consequence = (
        "Backdoors and privacy are tested on its present content. Restore it, or train again."
    )
    return [Verdict("caution", f"{f} changed after the training. {consequence}") for f in files]


def _model_folder(store: Path, name: str | None) -> Path:
    names = sorted(file.parent.name for file in store.glob("models/*/manifest.json"))
    if not names:
        raise InputError(
            f"{store} holds no trained model. Give the folder that train wrote, or for a party's "
            "store add its file with --data."
        )
    if name not in names and (name is not None or len(names) > 1):
        raise InputError(f"Name a model of {store} with --model. {suggest(name or '', names)}")
    return model_folder(store, name or names[0])


def _write(folder: Path, sections: list[Section]) -> Path:
    verdicts = [verdict for section in sections for verdict in section.verdicts]
    is_private = any(section.shows_private_rows for section in sections)
    page = render(
        "report.html",
        name=folder.resolve().name,
        date=datetime.now(UTC).date(),
        verdicts=verdicts,
        sections=sections,
        is_private=is_private,
    )
    findings = {section.name: section.findings for section in sections}
    storage.write_bytes(folder / "report.html", page.encode(), private=is_private)
    storage.save_json(
        folder / "audit.json", "audit", {"verdicts": [*map(asdict, verdicts)]} | findings
    )
    return folder / "report.html"
