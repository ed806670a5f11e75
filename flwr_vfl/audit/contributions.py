"""What each party adds to the model's score."""

import functools
import itertools
import math
from collections.abc import Callable

import torch
from matplotlib.figure import Figure

from flwr_vfl.audit.section import Section, picture, plain, render
from flwr_vfl.audit.trials import held_out
from flwr_vfl.data.labels.splitting import TEST
from flwr_vfl.hooks.server import masked
from flwr_vfl.models.task import METRIC_NAMES
from flwr_vfl.strategies.frozen import Embedded
from flwr_vfl.strategies.model import ServerModel
from flwr_vfl.strategies.summary import scores_alone

_EXACT_UP_TO = 7
_EVALUATIONS = 400


def shapley_values(value: Callable[[frozenset[int]], float], players: int) -> list[float]:
    """Return each player's mean gain on joining: over all orders if few, or else a sample."""
    value = functools.cache(value)
    generator = torch.Generator().manual_seed(0)
    if players <= _EXACT_UP_TO:
        orders = [list(order) for order in itertools.permutations(range(players))]
    else:
        pairs = range(math.ceil(_EVALUATIONS / players / 2))
        orders = [torch.randperm(players, generator=generator).tolist() for _ in pairs]
        orders += [order[::-1] for order in orders]
    gains = [0.0] * players
    for order in orders:
        for place, player in enumerate(order):
            gains[player] += value(frozenset(order[: place + 1])) - value(frozenset(order[:place]))
    return [gain / len(orders) for gain in gains]


def audit_contributions(model: ServerModel, data: Embedded) -> Section:
    """Return each party's score alone, the score lost without it, and its Shapley value."""
    rows, task, names = held_out(data), model.task, model.manifest.parties
    metric = task.headline(task.measure(model.predict(rows.blocks, rows.mask).scores, rows.targets))

    def value(present: frozenset[int]) -> float:
        shown = rows.mask & torch.tensor([i in present for i in range(len(names))]).to(rows.mask)
        scores = model.predict(masked(rows.blocks, shown), shown).scores
        return task.measure(scores, rows.targets).get(metric, 0.0)

    everyone, test = frozenset(range(len(names))), data.part(TEST)
    together, shapley = value(everyone), shapley_values(value, len(names))
    parties = {
        name: {
            "alone": task.measure(
                scores_alone(data, name, task, b"audit"), test.targets[test.mask[:, index]]
            ).get(metric),
            "lost_without": together - value(everyone - {index}),
            "shapley": shapley[index],
        }
        for index, name in enumerate(names)
    }
    findings = {
        "metric": metric,
        "together": together,
        "nobody": value(frozenset()),
        "exact": len(names) <= _EXACT_UP_TO,
        "parties": parties,
    }
    label = METRIC_NAMES[metric]
    chart = picture(_chart(names, shapley, label))
    return Section(
        "contributions",
        findings,
        render("contributions.html", label=label, chart=chart, **findings),
    )


def _chart(names: list[str], shapley: list[float], label: str) -> Figure:
    figure = Figure(figsize=(7, 0.9 + 0.32 * len(names)))
    axes = figure.subplots()
    bars = axes.barh(range(len(names)), shapley, color="#2b6cb0")
    axes.bar_label(bars, fmt="%.3f", padding=3)
    axes.set_yticks(range(len(names)), [plain(name) for name in names])
    axes.invert_yaxis()
    axes.set_xlabel(f"Shapley value ({label})")
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    return figure
