"""How far one lying or absent party can move the predictions, with and without the defence."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from flwr_vfl.audit.results import Results
from flwr_vfl.audit.section import Section, Verdict, picture, plain, render
from flwr_vfl.audit.trials import ATTACKS, Trial, held_out, refitted
from flwr_vfl.log import logger
from flwr_vfl.models.task import METRIC_NAMES
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.prediction.model import ServerModel

_ATTACKED_ROWS = 2000
# The share of the model's gain over guessing that must survive an attack.
_HOLDS, _BENDS = 0.9, 0.6


def audit_robustness(model: ServerModel, data: Embedded, results: Results) -> Section:
    """Return the scores under every inference-time attack, with each party as the attacker."""
    every, rows, task = held_out(data), held_out(data, _ATTACKED_ROWS), model.task
    is_defended = model.pipeline.changes_features or model.has_points
    other = refitted(model, data, "none" if is_defended else "rvfr")
    sides = (
        {"undefended": other, "defended": model}
        if is_defended
        else {"undefended": model, "defended": other}
    )
    trials = {side: Trial(version, data, rows) for side, version in sides.items()}
    own = "defended" if is_defended else "undefended"
    others = task.measure(
        other.predict(every.blocks, every.mask).scores, every.targets, every.weights
    )
    whole = {side: results.statistics if side == own else others for side in sides}
    attacks: dict[str, Any] = {}
    for party in model.manifest.weights:
        logger.info("Attacking as '%s'", party)
        attacks[party] = {
            attack: {
                side: _on_all_rows(trial.run(attack, [party]), trial.clean, whole[side])
                for side, trial in trials.items()
            }
            for attack in ATTACKS
        }
    baseline = model.tensors["baseline"].expand(len(every), -1)
    reported = results.metrics.get("certified", {}).get("accuracy")
    findings: dict[str, Any] = {
        "metric": task.headline(trials[own].clean),
        "rows": len(rows),
        "all_rows": results.metrics["split"][results.part],
        "model_is": own,
        "trusted": list(model.settings.trusted),
        "clean": {side: _on_all_rows(t.clean, t.clean, whole[side]) for side, t in trials.items()},
        "certified_accuracy": trials[own].certified() if reported is None else reported,
        "attacks": attacks,
    }
    guess = task.measure(baseline, every.targets, every.weights)
    findings["guessing"] = guess.get(findings["metric"], 0.0)
    label = METRIC_NAMES[findings["metric"]]
    html = render("robustness.html", label=label, chart=picture(_chart(findings)), **findings)
    return Section("robustness", findings, html, _verdicts(findings, guess, model))


def _on_all_rows(
    attacked: dict[str, float], clean: dict[str, float], whole: dict[str, float]
) -> dict[str, float]:
    """Carry the change from `clean` to `attacked`, both on a sample, over to the `whole` scores.

    Otherwise the sample's own clean score would be a second figure for the same model.
    """
    result = dict(attacked)
    for name in attacked.keys() & METRIC_NAMES.keys():
        if name == "r2" or not clean[name]:
            result[name] = min(1, whole[name] + (attacked[name] - clean[name]))
        else:
            result[name] = min(1, whole[name] * (attacked[name] / clean[name]))
    return result


def _verdicts(
    findings: dict[str, Any], guessing: dict[str, float], model: ServerModel
) -> list[Verdict]:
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
    if model.has_points:
        careful = "A smaller max_influence narrows how far it can move each row's score."
    else:
        careful = "To bound each party's influence, train with --scorecard --max-influence."
    if (findings["certified_accuracy"] or 0) > guessing.get("accuracy", 1):
        careful = "Where a decision matters, predict with --certify and act on certified rows only."
    return [
        judge(ATTACKS[:1], "If one party is absent", "Agree with that party that it stays online."),
        judge(
            ATTACKS[1:-1],
            "If one party sends false numbers blindly",
            crude if side == "defended" else retrain,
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
