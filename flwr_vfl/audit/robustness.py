"""How far one lying or absent party can move the predictions, with and without the defence."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from flwr_vfl.audit.section import Section, Verdict, picture, plain, render
from flwr_vfl.audit.trials import ATTACKS, Trial, held_out, refitted
from flwr_vfl.errors import InputError
from flwr_vfl.log import logger
from flwr_vfl.models.task import METRIC_NAMES
from flwr_vfl.strategies.frozen import Embedded
from flwr_vfl.strategies.model import ServerModel

_FEWEST_ROWS = 5
# The share of the model's gain over guessing that must survive an attack.
_HOLDS, _BENDS = 0.9, 0.6


def audit_robustness(model: ServerModel, data: Embedded) -> Section:
    """Return the scores under every inference-time attack, with each party as the attacker."""
    rows, task = held_out(data), model.task
    if len(rows) < _FEWEST_ROWS:
        raise InputError(
            f"The model kept {len(rows)} held-out rows, and an audit needs {_FEWEST_ROWS}. Train "
            "it with a larger test_share."
        )
    is_defended = model.pipeline.changes_features or model.additive is not None
    other = refitted(model, data, "none" if is_defended else "rvfr")
    sides = (
        {"undefended": other, "defended": model}
        if is_defended
        else {"undefended": model, "defended": other}
    )
    trials = {side: Trial(version, data, rows) for side, version in sides.items()}
    own = "defended" if is_defended else "undefended"
    attacks: dict[str, Any] = {}
    for party in model.manifest.weights:
        logger.info("Attacking as '%s'", party)
        attacks[party] = {
            attack: {side: trial.run(attack, [party]) for side, trial in trials.items()}
            for attack in ATTACKS
        }
    metric = task.headline(trials[own].clean)
    guess = task.measure(model.tensors["baseline"].expand(len(rows), -1), rows.targets)
    findings = {
        "metric": metric,
        "rows": len(rows),
        "model_is": own,
        "trusted": list(model.settings.trusted),
        "guessing": guess.get(metric, 0.0),
        "clean": {side: trial.clean for side, trial in trials.items()},
        "certified_accuracy": trials[own].certified(),
        "attacks": attacks,
    }
    label = METRIC_NAMES[metric]
    html = render("robustness.html", label=label, chart=picture(_chart(findings)), **findings)
    return Section("robustness", findings, html, _verdicts(findings, guess))


def _verdicts(findings: dict[str, Any], guessing: dict[str, float]) -> list[Verdict]:
    metric, side, guess = findings["metric"], findings["model_is"], findings["guessing"]
    clean, label = findings["clean"][side].get(metric, 0.0), METRIC_NAMES[metric]
    parties = [party for party in findings["attacks"] if party not in findings["trusted"]]
    if clean <= guess:
        return [
            Verdict("bad", "Even with every party honest, this model is no better than a guess.")
        ]

    def judge(attacks: tuple[str, ...], what: str, advice: str) -> Verdict:
        worst = {p: min(findings["attacks"][p][a][side][metric] for a in attacks) for p in parties}
        party = min(worst, key=lambda name: worst[name])
        kept = (worst[party] - guess) / (clean - guess)
        text = f"{what}, {label} goes from {clean:.3f} to {worst[party]:.3f} at worst ('{party}')."
        if kept >= _HOLDS:
            return Verdict("good", f"{text} No action is needed.")
        return Verdict("caution" if kept >= _BENDS else "bad", f"{text} {advice}")

    if not parties:
        return [
            Verdict("caution", "Every party is marked as trusted, so no lie is defended against.")
        ]
    retrain = "This model has no defence: train it again with --defense rvfr."
    crude = (
        "Watch the 'suspects' column of the predictions, and hold back the rows that name a party."
    )
    careful = (
        "Where a decision matters, predict with --certify and act on certified rows only."
        if (findings["certified_accuracy"] or 0) > guessing.get("accuracy", 1)
        else "The others cannot check what it says, so use this model only with parties you trust."
    )
    return [
        judge(ATTACKS[:1], "If one party is absent", "Agree with that party that it stays online."),
        judge(
            ATTACKS[1:-1], "If one party sends crude lies", crude if side == "defended" else retrain
        ),
        judge(
            ATTACKS[-1:],
            "If one party knows the model and lies with care",
            careful if side == "defended" else retrain,
        ),
    ]


def _chart(findings: dict[str, Any]) -> Figure:
    """Draw, for each attack, the score under its worst attacker."""
    metric, figure = findings["metric"], Figure(figsize=(8, 3.2))
    axes, places = figure.subplots(), np.arange(len(ATTACKS) + 1)
    for shift, side, colour in ((-0.2, "undefended", "#c05621"), (0.2, "defended", "#2b6cb0")):
        worst = [
            min(results[attack][side].get(metric, 0.0) for results in findings["attacks"].values())
            for attack in ATTACKS
        ]
        scores = [findings["clean"][side].get(metric, 0.0), *worst]
        bars = axes.bar(places + shift, np.clip(scores, 0, None), 0.4, color=colour, label=side)
        axes.bar_label(bars, [f"{s:.2f}" if s >= 0 else "< 0" for s in scores], fontsize=8)
    axes.axhline(max(0, findings["guessing"]), color="#555", linestyle=":", label="guessing")
    axes.set_xticks(places, [plain(name) for name in ("no attack", *ATTACKS)])
    axes.set(ylabel=METRIC_NAMES[metric], ylim=(0, 1.08))
    axes.legend(ncols=3, frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1))
    axes.spines[["top", "right"]].set_visible(False)
    return figure
