"""An additive model's points, and what a bound on each party's influence costs and proves."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from flwr_vfl.audit.section import Section, Verdict, picture, plain, render
from flwr_vfl.audit.trials import held_out
from flwr_vfl.data.labels.reading import Target
from flwr_vfl.heads.additive import AdditiveHead
from flwr_vfl.hooks.pipeline import Pipeline
from flwr_vfl.models.levels import fit_levels, nearest_level
from flwr_vfl.models.task import METRIC_NAMES, as_outputs, weighted_mean
from flwr_vfl.prediction.columns import points_units
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.prediction.model import ServerModel
from flwr_vfl.randomness import seeded
from flwr_vfl.strategies.frozen import fit_final

_BOUNDS = (1.0, 0.5, 0.25, 0.1, 0.05)
_BANDS, _MOST_CLASSES, _MOST_CURVES = 16, 10, 8
# The share of the model's gain over guessing that must survive the worst case.
_HOLDS, _BENDS = 0.9, 0.6


def audit_scorecard(model: ServerModel, data: Embedded) -> Section:
    """Return the points of an additive `model`, and its scores under other bounds."""
    rows, task, trusted = held_out(data), model.task, list(model.settings.trusted)
    points = model.points(data.blocks, data.mask)
    assert points is not None
    spreads = dict(zip(data.blocks, points.std(0).mean(1).tolist(), strict=True))
    strongest = max(model.manifest.weights, key=lambda party: spreads[party])
    choices = [trusted]
    if strongest not in trusted and len(model.manifest.weights) > len(trusted) + 1:
        choices.append([*trusted, strongest])
    guess = task.measure(
        model.tensors["baseline"].expand(len(rows), -1), rows.targets, rows.weights
    )
    findings = {
        "metric": (metric := task.headline(guess)),
        "rows": len(rows),
        "guessing": guess.get(metric, 0.0),
        "liars": model.settings.liars,
        "max_influence": model.settings.max_influence,
        "strongest": strongest,
        "trades": [{"trusted": t, "bounds": _trade(model, data, rows, t)} for t in choices],
        **_table(model, data, points),
    }
    html = render(
        "scorecard.html",
        **findings,
        kind=task.kind,
        label=METRIC_NAMES[metric],
        points_chart=picture(_points_chart(findings)),
        trade_chart=picture(_trade_chart(findings)),
    )
    return Section("scorecard", findings, html, _verdicts(findings))


def worst_case(model: ServerModel, rows: Embedded, liars: Sequence[str] = ()) -> float:
    """Return the lowest AUC, accuracy or R² that lies can cause, even with the labels known.

    `liars` names the liars. Without it, each row meets those that the model's `liars` allows and
    that harm it most. Of several regression targets, this is about the first.
    """
    task, targets = model.task, rows.targets
    scores = model.predict(rows.blocks, rows.mask).scores
    interval = model.interval(rows.blocks, rows.mask, scores, liars)
    assert interval is not None
    if task.kind == "multiclass":
        assert interval.certified is not None
        proven = interval.certified & (task.decide(scores) == targets)
        return float(weighted_mean(proven.double(), rows.weights))
    if task.is_regression:
        targets = targets[:, :1]
        worst = interval.low.where(2 * targets[:, 0] > interval.low + interval.high, interval.high)
        return task.measure(worst[:, None], targets, rows.weights).get("r2", 0.0)
    worst = interval.low.where(targets == 1, interval.high).logit(1e-15)
    measured = task.measure(as_outputs(task, worst[:, None]), targets, rows.weights)
    return measured[task.headline(measured)]


def _trade(
    model: ServerModel, data: Embedded, rows: Embedded, trusted: list[str]
) -> list[dict[str, Any]]:
    """Return the clean and the worst scores under each bound, with the head fitted anew."""
    own, lines = model.settings.max_influence, []
    for bound in (None, *sorted({*_BOUNDS, own or _BOUNDS[0]}, reverse=True)):
        is_current = bound == own and trusted == list(model.settings.trusted)
        other = model if is_current else _rebounded(model, data, bound, trusted)
        scores = other.predict(rows.blocks, rows.mask).scores
        clean = model.task.measure(scores, rows.targets, rows.weights)
        untrusted = [party for party in model.manifest.weights if party not in trusted]
        lines.append(
            {
                "max_influence": bound,
                "is_current": is_current,
                "clean": clean.get(model.task.headline(clean), 0.0),
                "worst": worst_case(other, rows),
                "parties": {party: worst_case(other, rows, [party]) for party in untrusted},
            }
        )
    return lines


def _rebounded(
    model: ServerModel, data: Embedded, bound: float | None, trusted: list[str]
) -> ServerModel:
    settings = model.settings.model_copy(update={"max_influence": bound, "trusted": (*trusted,)})
    with seeded(0):
        head = settings.build_head(model.manifest.blocks, model.task, model.tensors["baseline"])
    head.links = model.head.links
    # Hooks that mask a block cannot widen its range, so the worst case holds without them.
    other = replace(model, settings=settings, head=head, pipeline=Pipeline([]))
    fit_final(other, data, b"audit", refit=True)
    return other


def _table(model: ServerModel, data: Embedded, points: Tensor) -> dict[str, Any]:
    """Return each party's points in the units of ``--explain``: by band, or else by class."""
    head, task = model.head.module, model.task
    assert isinstance(head, AdditiveHead)
    mean, unit = model.tensors["scale"][:, 0].tolist() if task.is_regression else (0.0, 1.0)
    classes = Target.from_state(model.manifest.target).classes if task.kind == "multiclass" else []
    outcomes = (data.targets[:, 0] * unit + mean if task.is_regression else data.targets).double()
    mean, unit = points_units(model)
    parties = {}
    for index, party in enumerate(data.blocks):
        held, own = data.mask[:, index], unit * points[:, index, :1]
        bands = []
        if not classes and held.any():
            levels = fit_levels(own[held], _BANDS)
            chosen = nearest_level(own, levels)
            bands = [
                {
                    "points": level,
                    "share": float(members.sum() / held.sum()),
                    "observed": float(outcomes[members].mean()),
                }
                for band, level in enumerate(levels[:, 0].tolist())
                if (members := held & (chosen == band)).any()
            ]
        fewest, most, absent = ((unit * end[index]).tolist() for end in (*head.ranges, head.absent))
        parties[party] = {"bands": bands, "fewest": fewest, "most": most, "absent": absent}
    base = float(head.base[0]) * unit + mean
    shown = list(classes[:_MOST_CLASSES])
    return {"base": base, "is_log": model.head.link.is_log, "classes": shown, "parties": parties}


def _verdicts(findings: dict[str, Any]) -> list[Verdict]:
    label, guess = METRIC_NAMES[findings["metric"]], findings["guessing"]
    own, *alternatives = findings["trades"]
    now = next(line for line in own["bounds"] if line["is_current"])
    if not now["parties"] or not findings["liars"] or now["clean"] <= guess:
        return []
    text = (
        f"Whatever {findings['liars']} untrusted {'party' if findings['liars'] == 1 else 'parties'}"
        f" may send or may have done in training, {label} falls from {now['clean']:.3f} to "
        f"{now['worst']:.3f} at worst. That is proven."
    )
    kept = (now["worst"] - guess) / (now["clean"] - guess)
    if kept >= _HOLDS:
        return [Verdict("good", f"{text} No action is needed.")]
    trade = (*alternatives, own)[0]
    affordable = [
        line
        for line in trade["bounds"]
        if line["clean"] - guess >= _HOLDS * (now["clean"] - guess) and line["max_influence"]
    ]
    best = max(affordable, key=lambda line: line["worst"], default=now)
    advice = "No bound saves a ranking from the party that holds its signal."
    if best["worst"] > max(now["worst"], guess):
        trusting = f" and '{findings['strongest']}' trusted" if alternatives else ""
        advice = (
            f"With max_influence = {best['max_influence']:g}{trusting}, these figures would be "
            f"{best['clean']:.3f} and {best['worst']:.3f}."
        )
    return [Verdict("caution" if kept >= _BENDS else "bad", f"{text} {advice}")]


def _points_chart(findings: dict[str, Any]) -> Figure:
    """Draw the weightiest parties' points over their rows, or with several classes their ranges."""
    figure, parties = Figure(figsize=(8, 3.4)), findings["parties"]
    axes = figure.subplots()
    ranked = sorted(parties, key=lambda p: min(parties[p]["fewest"]) - max(parties[p]["most"]))
    for party in ranked[:_MOST_CURVES]:
        own = parties[party]
        if findings["classes"]:
            low, high = min(own["fewest"]), max(own["most"])
            axes.barh(plain(party), high - low, 0.6, low, color="#2b6cb0")
            axes.set(xlabel="points that the party can add to a class's logit")
        elif own["bands"]:
            edges = torch.tensor([0, *(100 * band["share"] for band in own["bands"])]).cumsum(0)
            heights = [band["points"] for band in own["bands"]]
            axes.stairs(heights, edges, baseline=None, linewidth=2, label=f" {plain(party)}")
            axes.set(xlabel="% of the party's rows, from fewest points to most", ylabel="points")
            axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _trade_chart(findings: dict[str, Any]) -> Figure:
    """Draw the clean score and each liar's worst case over the bounds."""
    figure, trades = Figure(figsize=(8, 3.2)), findings["trades"]
    panels = figure.subplots(1, len(trades), sharey=True, squeeze=False)[0]
    shown = sorted(first := trades[0]["bounds"][0]["parties"], key=first.get)[:_MOST_CURVES]
    for axes, trade in zip(panels, trades, strict=True):
        lines = trade["bounds"]
        bounds = [
            f"{line['max_influence']:g}" if line["max_influence"] else "none" for line in lines
        ]
        axes.plot(bounds, [line["clean"] for line in lines], "k-o", label="nobody lies")
        for colour, party in enumerate(shown):
            if party not in trade["trusted"]:
                worst = [max(0, line["parties"][party]) for line in lines]
                axes.plot(bounds, worst, f"C{colour}.-", label=f" {plain(party)} lies".strip())
        axes.axhline(max(0, findings["guessing"]), color="#555", linestyle=":", label="guessing")
        title = plain(", ".join(trade["trusted"]) or "nobody", 36)
        axes.set(xlabel="max_influence", title=f"{title} trusted", ylim=(-0.03, 1.03))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel(METRIC_NAMES[findings["metric"]])
    handles = panels[0].get_legend_handles_labels()
    panels[-1].legend(*handles, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure
