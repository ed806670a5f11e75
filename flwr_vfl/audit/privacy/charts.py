"""The privacy part's pictures."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from flwr_vfl.audit.privacy.scores import Leak
from flwr_vfl.audit.section import plain
from flwr_vfl.models.task import METRIC_NAMES

_PANEL_INCHES = 4.2
_MARKERS = "osD^"


def picture_grid(leaks: Mapping[str, Leak]) -> Figure:
    """Return a panel for each leak of images, with the originals above their reconstructions."""
    strips = {
        f"{title}: {leak.identified:.0%} identified, SSIM {leak.ssim:.2f}": _strip(leak.pictures)
        for title, leak in leaks.items()
        if leak.pictures is not None
    }
    height, width = next(iter(strips.values())).shape[:2]
    rows, tall = math.ceil(len(strips) / 2), _PANEL_INCHES * min(1, height / width) + 0.3
    figure = Figure(figsize=(2 * _PANEL_INCHES, rows * tall), layout="constrained")
    for place, (title, strip) in enumerate(strips.items(), 1):
        axes = figure.add_subplot(rows, 2, place)
        axes.imshow(strip.numpy(), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set_title(title, fontsize=9, loc="left")
        axes.set_axis_off()
    return figure


def preset_chart(findings: Mapping[str, Any]) -> Figure:
    """Return the model's score against what known pairs rebuild of each party, by preset."""
    figure = Figure(figsize=(2 * _PANEL_INCHES, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for colour, name in enumerate(findings["parties"]):
        points = [
            (leak["identified"], _likeness(leak), row["score"], marker)
            for row, marker in zip(findings["presets"].values(), _MARKERS, strict=False)
            if (leak := row["parties"][name].get("known-pairs"))
        ]
        for column, axes in enumerate((left, right)):
            shares, scores = [p[column] for p in points], [p[2] for p in points]
            label = None if column else f" {plain(name)}"
            axes.plot(shares, scores, color=f"C{colour}", linewidth=1, alpha=0.7, label=label)
            for point in points:
                axes.plot(point[column], point[2], point[3], color=f"C{colour}")
    for preset, marker in zip(findings["presets"], _MARKERS, strict=False):
        left.plot([], [], marker, color="0.3", label=preset)
    left.set(xlabel="rows identified", ylabel=f"the copy's {METRIC_NAMES[findings['metric']]}")
    right.set(xlabel="share of the columns recovered, or SSIM")
    for axes in (left, right):
        axes.set(xlim=(-0.03, 1.03), ylim=_wide_enough(left))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False, fontsize=8)
    return figure


def budget_chart(findings: Mapping[str, Any]) -> Figure:
    """Return the model's score, and how well each party guesses labels, by `gradient_epsilon`."""
    figure = Figure(figsize=(2 * _PANEL_INCHES, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    lines = findings["budgets"]["lines"]
    names = [f"{line['epsilon']:g}" if line["epsilon"] else "clear" for line in lines]
    left.plot(names, [line["score"] for line in lines], "o-", color="0.2")
    for colour, party in enumerate(lines[0]["parties"]):
        for key, style, label in (("attack", "o-", f" {plain(party)}"), ("model", ":", None)):
            scores = [line["parties"][party].get(key, math.nan) for line in lines]
            right.plot(names, scores, style, color=f"C{colour}", markersize=4, label=label)
    right.plot([], [], ":", color="0.3", label="its model on new rows")
    left.set(ylabel=f"the copy's {METRIC_NAMES[findings['metric']]}", ylim=_wide_enough(left))
    right.set(ylabel=f"{METRIC_NAMES[findings['labels']['metric']]} on the training labels")
    for axes in (left, right):
        axes.set(xlabel="gradient_epsilon")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False, fontsize=8)
    return figure


def _wide_enough(axes: Axes) -> tuple[float, float]:
    """Return limits for a score. A few thousandths are noise, and should not fill the chart."""
    low, high = axes.get_ylim()
    margin = max(0, 0.05 - (high - low)) / 2
    return low - margin, high + margin


def _likeness(leak: Mapping[str, Any]) -> float:
    return float(leak["ssim"] if "ssim" in leak else fmean(leak.get("columns", {0: 0}).values()))


def _strip(pictures: Tensor) -> Tensor:
    """Tile ``[2, n, channels, rows, columns]`` into one picture, in colour if it has three."""
    tiles = pictures.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    return tiles if tiles.shape[2] == 3 else tiles.mean(2)
