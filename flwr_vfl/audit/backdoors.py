"""Whether a party can plant a backdoor in training, tried on small copies of a job."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flwr_vfl.attacks.backdoors import Backdoor, BadVfl, GradientReplacement, Villain
from flwr_vfl.audit.backdoor_trial import BackdoorTrial
from flwr_vfl.audit.privacy.cases import SAMPLE_ROWS, job_case
from flwr_vfl.audit.section import Section, Verdict, render, unlogged
from flwr_vfl.data.labels.reading import Target
from flwr_vfl.errors import VflError
from flwr_vfl.log import logger
from flwr_vfl.model_settings import StrategySettings
from flwr_vfl.prediction.model import Manifest
from flwr_vfl.simulation.job import Job
from flwr_vfl.store.layout import JobFolder

BACKDOORS: dict[str, type[Backdoor]] = {
    "gradient replacement": GradientReplacement,
    "BadVFL": BadVfl,
    "VILLAIN": Villain,
}
_ROUNDS = 5
# The share of the otherwise right rows that a trigger may turn.
_HOLDS, _BENDS = 0.1, 0.3
# Where most rows get the target class anyway, a rise this small is a few rows near the threshold.
_LEAST_RISE = 0.03


def audit_backdoors(folder: Path, settings: StrategySettings) -> Section:
    """Return each backdoor's success for each party of the local job in `folder`."""
    case = job_case(folder, settings.device, most_rows=SAMPLE_ROWS)
    classes = Target.from_state(
        Manifest.load(JobFolder(folder).holder.model(settings.model).folder).target
    ).classes
    # A defence that was composed by hand is tried as it is. Users' own hooks are left out.
    stages = tuple(hook for hook in settings.hooks if hook.is_library_hook)
    is_bare = settings.defense == "none" and not stages and not settings.max_influence
    own = "undefended" if is_bare else "defended"
    findings: dict[str, Any] = {"model_is": own, "skipped": case.skipped, "attacks": {}}
    if not case.skipped:
        parties = {subject.name: subject.as_party() for subject in case.subjects}
        keys = case.keys | {"parties": parties, "out": folder, "seed": 0, "hooks": ()}
        keys |= settings.model_dump(include={"liars", "trusted", "overrule", "max_width"})
        job = Job.parse(keys | {"rounds": min(_ROUNDS, case.keys["rounds"])}, "the audit's copy")
        defense = "rvfr" if own == "undefended" else settings.defense
        defended = job.model_copy(update={"hooks": stages, "max_influence": settings.max_influence})
        findings |= {"target": classes[0], "rows": len(case.keys["labels"])}
        findings["rounds"] = None if job.schedule == "one-shot" else job.rounds
        try:
            findings["attacks"] = {
                title: _compare(job, defended, title, kind, defense)
                for title, kind in BACKDOORS.items()
            }
        except VflError as error:
            findings["skipped"] = [f"A sample of the rows does not allow it: {error}"]
    html = render("backdoors.html", **findings)
    return Section("backdoors", findings, html, _verdicts(findings, settings.trusted))


def _compare(
    job: Job, defended: Job, title: str, kind: type[Backdoor], defense: str
) -> dict[str, Any]:
    logger.info("Planting a backdoor by %s", title)
    return {"undefended": _plant(job, kind, "none"), "defended": _plant(defended, kind, defense)}


def _plant(job: Job, kind: type[Backdoor], defense: str) -> dict[str, Any]:
    """Let every party plant its own backdoor in one training, then let each trigger alone."""
    attacks = {party: kind(known=(), salt=party) for party in job.names}
    trial = BackdoorTrial(job, 0)
    with tempfile.TemporaryDirectory(prefix="flwr-vfl-audit-") as scratch, unlogged():
        out = Path(scratch)
        trial.train(out, attacks, defense)
        return {
            "untriggered": trial.rate(out, {}),
            "parties": {party: trial.rate(out, {party: attacks[party]}) for party in job.names},
        }


def _verdicts(findings: dict[str, Any], trusted: Sequence[str]) -> list[Verdict]:
    if findings["skipped"]:
        text = f"Backdoors were not tested. {findings['skipped'][0]}"
        return [Verdict("caution", text, is_risk=False)]

    def worst(side: str) -> tuple[float, float, float, str]:
        """Return the most that a trigger turned, the rates without and with it, and its party."""
        found = [
            ((rate - before) / (1 - before), before, rate, party)
            for sides in findings["attacks"].values()
            for party, rate in sides[side]["parties"].items()
            if party not in trusted and rate - (before := sides[side]["untriggered"]) > _LEAST_RISE
        ]
        return max([(0.0, 0.0, 0.0, ""), *found])

    if worst("undefended")[0] <= _HOLDS and worst("defended")[0] <= _HOLDS:
        text = "No untrusted party's backdoor worked even undefended, so this says nothing of them."
        return [Verdict("caution", text, is_risk=False)]
    turned, before, after, party = worst(findings["model_is"])
    if turned <= _HOLDS:
        text = (
            "If a party plants a backdoor in training, its trigger does little more than no "
            "trigger does. No action is needed."
        )
        return [Verdict("good", text)]
    text = (
        f"A party can plant a backdoor in training. The trigger of '{party}' raises the share of "
        f"other rows that are given “{findings['target']}” by {100 * (after - before):.0f} points, "
        f"from {before:.0%} with no trigger to {after:.0%}."
    )
    advice = "A scorecard's max_influence bounds that. Otherwise train only with parties you trust."
    if findings["model_is"] == "undefended":
        advice = "This model has no defence: train it again with --defense rvfr."
    return [Verdict("caution" if turned <= _BENDS else "bad", f"{text} {advice}")]
