"""Choose the parts of an audit that a folder allows, and write them as JSON and as one page."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple

from flwr_vfl.audit import privacy
from flwr_vfl.audit.backdoors import audit_backdoors
from flwr_vfl.audit.conclusion import conclude, describe_quality
from flwr_vfl.audit.contributions import audit_contributions
from flwr_vfl.audit.performance import audit_performance
from flwr_vfl.audit.privacy.given import audit_given
from flwr_vfl.audit.results import Results, load_metrics
from flwr_vfl.audit.robustness import audit_robustness
from flwr_vfl.audit.scorecard import audit_scorecard
from flwr_vfl.audit.section import Section, Verdict, render
from flwr_vfl.clients.config import load_party
from flwr_vfl.devices import DeviceName
from flwr_vfl.errors import InputError
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.prediction.model import ServerModel
from flwr_vfl.settings import Settings, suggest
from flwr_vfl.simulation.job import changed_files
from flwr_vfl.store import storage
from flwr_vfl.store.layout import HolderStore, JobFolder, Reports

_SERVER_ALONE = (
    "This is the label holder's folder alone, so no backdoor and no attack on privacy was tried. "
    "Each party can audit its own privacy, with: flwr-vfl audit party.toml"
)


class AuditSettings(Settings):
    """What to audit.

    Attributes
    ----------
    model : str, optional
        Which one, in a label holder's store that has several.
    data : Path, optional
        The party's file, when the folder is a party's store.
    group : tuple of str
        Columns of the labels file to give scores by.
    """

    only: Literal["performance", "robustness", "privacy"] | None = None
    group: tuple[str, ...] = ()
    model: str | None = None
    data: Path | None = None
    device: DeviceName = "auto"


class Report(NamedTuple):
    """Where an audit's page is, and what it opens with."""

    page: Path
    conclusion: list[str]
    verdicts: list[Verdict]


def audit(path: Path, settings: AuditSettings) -> Report:
    """Write ``audit.json`` and ``report.html``.

    `path` is a local job's folder, a label holder's store, a party's store or a ``party.toml``.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the folder that train wrote.")
    if path.is_file() and path.suffix != ".toml":
        raise InputError(f"{path} is a file. Give the folder that train wrote, or a party.toml.")
    if path.is_file() and settings.data:
        raise InputError(f"{path} names the party's file itself. Leave --data out.")
    if not (path.is_file() or settings.data):
        return _audit_model(path, settings)
    if settings.model or settings.only not in (None, "privacy") or settings.group:
        left_out = "--group" if settings.group else "--model and --only"
        raise InputError(
            f"A party audits only the privacy of its newest model. Leave {left_out} out."
        )
    if settings.data:
        return _write(path, [privacy.audit_party_store(path, settings.data, settings.device)])
    return _write(load_party(path).store.folder, [privacy.audit_party(path, settings.device)])


def _audit_model(folder: Path, settings: AuditSettings) -> Report:
    job = JobFolder(folder)
    store = job.server if job.server.is_dir() else folder
    is_job = job.job.exists()
    if settings.group and settings.only not in (None, "performance"):
        raise InputError(f"--only {settings.only} gives no scores by group. Leave one of them out.")
    if settings.only == "privacy" and not is_job and HolderStore(store).model_names():
        return _write(folder, [audit_given(store)], caveats=[Verdict("caution", _SERVER_ALONE)])
    own = _model_folder(store, settings.model)
    if settings.only == "privacy":
        metrics = load_metrics(own)
        quality = describe_quality(metrics, metrics.get("test_intervals", {}))
        sections = [privacy.audit_privacy(folder, settings.device)]
        return _write(folder, sections, quality, _changes(folder))
    results = Results.load(own)
    quality = describe_quality(results.metrics, results.intervals)
    sections = [] if settings.only == "robustness" else [audit_performance(results, settings.group)]
    if settings.only == "performance":
        return _write(folder, [*sections, audit_contributions(results)], quality)
    model = ServerModel.load(own, {"device": settings.device})
    data = Embedded.load_sample(own, model.tensors["baseline"].device)
    sections += [
        audit_contributions(results, (model, data)),
        audit_robustness(model, data, results),
    ]
    if model.has_points:
        sections.append(audit_scorecard(model, data))
    if not is_job:
        sections += [audit_given(store)] if settings.only is None else []
        return _write(folder, sections, quality, [Verdict("caution", _SERVER_ALONE)])
    if not model.task.is_regression:
        sections.append(audit_backdoors(folder, model.settings))
    if settings.only is None:
        sections.append(privacy.audit_privacy(folder, settings.device))
    return _write(folder, sections, quality, _changes(folder))


def _changes(folder: Path) -> list[Verdict]:
    files = changed_files(folder)
    consequence = (
        "Backdoors and privacy are tested on its present content. Restore it, or train again."
    )
    return [Verdict("caution", f"{f} changed after the training. {consequence}") for f in files]


def _model_folder(store: Path, name: str | None) -> Path:
    names = HolderStore(store).model_names()
    if not names:
        raise InputError(
            f"{store} holds no trained model. Give the folder that train wrote, or for a party's "
            "store add its file with --data."
        )
    if name not in names and (name is not None or len(names) > 1):
        raise InputError(f"Name a model of {store} with --model. {suggest(name or '', names)}")
    return HolderStore(store).model(name or names[0]).folder


def _write(
    folder: Path,
    sections: list[Section],
    quality: str | None = None,
    caveats: Sequence[Verdict] = (),
) -> Report:
    conclusion = conclude(quality, sections)
    verdicts = [*caveats, *(verdict for section in sections for verdict in section.verdicts)]
    is_private = any(section.shows_private_rows for section in sections)
    page = render(
        "report.html",
        name=folder.resolve().name,
        date=datetime.now(UTC).date(),
        conclusion=conclusion,
        verdicts=verdicts,
        has_attacks=any(section.name in ("robustness", "privacy") for section in sections),
        sections=sections,
        is_private=is_private,
    )
    findings = {section.name: section.findings for section in sections}
    storage.write_bytes(Reports(folder).report, page.encode(), private=is_private)
    listed = [{"level": verdict.level, "text": verdict.text} for verdict in verdicts]
    opening = {"conclusion": conclusion, "verdicts": listed}
    storage.save_json(Reports(folder).audit, "audit", opening | findings)
    return Report(Reports(folder).report, conclusion, verdicts)
