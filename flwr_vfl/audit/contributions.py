"""What each partner adds to the model's score, and whether that is more than chance."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from flwr_vfl.audit.refits import REFITS, Refits
from flwr_vfl.audit.results import Results
from flwr_vfl.audit.section import Section, Verdict, picture, plain, render
from flwr_vfl.audit.trials import held_out
from flwr_vfl.data.names import listing
from flwr_vfl.evaluation.bootstrap import Bootstrap, interval
from flwr_vfl.evaluation.statistics import Scored
from flwr_vfl.hooks.server import masked
from flwr_vfl.log import logger
from flwr_vfl.model_settings import OWN_FEATURES
from flwr_vfl.models.task import METRIC_NAMES
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.prediction.model import ServerModel
from flwr_vfl.prediction.shapley import EXACT_UP_TO, shapley_values

_SHAPLEY_ROWS = 6000


def audit_contributions(
    results: Results, attacked: tuple[ServerModel, Embedded] | None = None
) -> Section:
    """Return what each partner adds to the own columns, and what is lost without it.

    Shapley values take many predictions, and need the model and its rows in `attacked`.
    """
    metric, names = results.metric, results.manifest.parties
    everyone, own = frozenset(names), frozenset({OWN_FEATURES} & {*names})
    pairs = {name: ((own - {name}, own | {name}), (everyone - {name}, everyone)) for name in names}
    logger.info("Fitting heads with and without each party")
    refits = Refits(results, {subset for both in pairs.values() for subset in (*both[0], *both[1])})
    parties: dict[str, Any] = {}
    for name in names:
        gain, lost = (refits.gain(*pair) for pair in pairs[name])
        parties[name] = {
            "alone": results.metrics["parties"][name].get("alone", {}).get(metric),
            "gain": gain[0],
            "lost_without": lost[0],
            "intervals": {"gain": gain[1], "lost_without": lost[1]},
        }
    together = results.statistics[metric]
    findings = {"metric": metric, "together": together, "parties": parties}
    if attacked:
        nobody, shares = _shapley(*attacked, metric, together)
        findings |= {"nobody": nobody, "exact": len(names) <= EXACT_UP_TO}
        for party, share in zip(parties.values(), shares, strict=True):
            party["shapley"] = float(share[0])
            party["intervals"]["shapley"] = interval(party["shapley"], share[1:].numpy())
    label = METRIC_NAMES[metric]
    partners = {name: party for name, party in parties.items() if name not in own}
    html = render(
        "contributions.html",
        **findings,
        label=label,
        own=OWN_FEATURES if own else None,
        refits=REFITS,
        worth={name: _worth(party) for name, party in partners.items()},
        chart=picture(_chart(partners, label, "your own columns" if own else "guessing")),
    )
    summary = _summary(partners, label, parties[OWN_FEATURES]["alone"] if own else None)
    return Section("contributions", findings, html, list(_verdicts(partners)), summary=summary)


def _shapley(
    model: ServerModel, data: Embedded, metric: str, together: float
) -> tuple[float, list[Tensor]]:
    """Return the score of nobody, and each party's value followed by its bootstrap deviations."""
    rows, task, count = held_out(data, _SHAPLEY_ROWS), model.task, len(data.blocks)
    bootstrap = Bootstrap(task, rows.targets)

    def value(present: frozenset[int]) -> Tensor:
        shown = rows.mask & torch.tensor([i in present for i in range(count)]).to(rows.mask)
        scores = model.predict(masked(rows.blocks, shown), shown).scores
        scored = Scored.of(task, scores, rows.targets, rows.weights, model.tensors["scale"])
        score = task.measure(scores, rows.targets, rows.weights).get(metric, 0.0)
        return torch.from_numpy(np.append(score, bootstrap.deviations(scored, metric)[metric]))

    nobody, everyone = (float(value(frozenset(range(size)))[0]) for size in (0, count))
    # The rows may be a sample, and it is the model's one score that the values share out.
    scale = (together - nobody) / (everyone - nobody) if everyone != nobody else 1.0
    return nobody, [scale * share for share in shapley_values(value, count)]


def _worth(party: dict[str, Any]) -> str:
    gain, lost = ((party["intervals"][key] or [0])[0] > 0 for key in ("gain", "lost_without"))
    return "needed" if lost else "replaceable" if gain else "no gain shown"


def _named(partners: dict[str, Any], worth: str) -> list[str]:
    ranked = sorted(partners, key=lambda name: -partners[name]["lost_without"])
    return [name for name in ranked if _worth(partners[name]) == worth]


def _summary(partners: dict[str, Any], label: str, own: float | None) -> str:
    sentences = [] if own is None else [f"Your own columns alone reach {own:.3f}."]
    if needed := _named(partners, "needed"):
        lost = partners[needed[0]]["lost_without"]
        sentences.append(
            f"The most valuable partner is '{needed[0]}': without it, {label} is about {lost:.3f} "
            "lower."
        )
    if idle := _named(partners, "no gain shown"):
        sentences.append(f"No gain is shown from {listing(idle)}.")
    return " ".join(sentences)


def _verdicts(partners: dict[str, Any]) -> Iterator[Verdict]:
    if needed := _named(partners, "needed"):
        which = f"any one of {listing(needed)}" if needed[1:] else listing(needed)
        yield Verdict("good", f"The model would be clearly worse without {which}.")
    if spare := _named(partners, "replaceable"):
        yield Verdict(
            "good",
            f"There is signal in {listing(spare)}, but the other parties could make up for "
            f"{'any one of these' if spare[1:] else 'it'}.",
        )
    if idle := _named(partners, "no gain shown"):
        yield Verdict(
            "caution",
            f"The held-out rows show no gain from {listing(idle)}. Train without, and compare.",
        )


def _chart(partners: dict[str, Any], label: str, baseline: str) -> Figure:
    figure = Figure(figsize=(8.4, 1.1 + 0.3 * len(partners)), layout="constrained")
    titles = {"gain": f"Gain over {baseline}", "lost_without": "Lost without it"}
    for axes, (key, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        for place, party in enumerate(partners.values()):
            axes.plot(party["intervals"][key] or [np.nan] * 2, [place] * 2, color="#2b6cb0")
            axes.plot(party[key], place, "o", color="#2b6cb0", markersize=4)
        axes.axvline(0, color="#555", linestyle=":", linewidth=1)
        axes.set_yticks(range(len(partners)), [plain(name) for name in partners])
        axes.set(title=title, xlabel=label, ylim=(len(partners) - 0.5, -0.5))
        axes.locator_params("x", nbins=5)
        axes.spines[["top", "right"]].set_visible(False)
    return figure
