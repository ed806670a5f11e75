"""Table 2 and Figures 2 and 3, from whichever cells have been run."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flwr_vfl.store import storage
from simulations.rvfr_paper.paper import METHODS, PAPER_METHODS, RECIPES, SETTINGS

_COLOURS = ("#8c8c8c", "#e69f00", "#cc79a7", "#56b4e9", "#3d3d3d", "#009e73")
_UNATTACKED = "vanilla without adversaries"
# A title, the run, and the figure of that run.
_PANELS = (
    ("Backdoor:\nsuccess (lower is better)", "backdoor", "backdoor"),
    ("Backdoor:\nclean accuracy", "backdoor", "accuracy"),
    ("Backdoor, G1 missing:\nsuccess (lower is better)", "backdoor", "backdoor_missing"),
    ("Backdoor, G1 missing:\nclean accuracy", "backdoor", "accuracy_missing"),
    ("FGSM, G1 missing:\naccuracy", "clean", "evasion_missing"),
)
_COLUMNS = (
    ("backdoor success", "backdoor", "backdoor"),
    ("the same, trained clean", "clean", "backdoor"),
    ("accuracy, backdoored", "backdoor", "accuracy"),
    ("success, G1 missing", "backdoor", "backdoor_missing"),
    ("accuracy, G1 missing", "clean", "accuracy_missing"),
    ("with FGSM too", "clean", "evasion_missing"),
)


def write_report(out: Path) -> str:
    """Write ``tables.md`` and the figures for the results in `out`, and return the tables."""
    files = sorted((out / "results").glob("*.json"))
    results = pd.DataFrame([storage.load_json(file, "result") for file in files])
    settings = [name for name in SETTINGS if name in set(results["setting"])]
    methods = [name for name in METHODS if name in set(results["method"])]
    for data, recipe in RECIPES.items():
        if own := [name for name in settings if SETTINGS[name].data == data]:
            _figure(results, own, methods).savefig(out / f"figure-{recipe.figure}.png", dpi=100)
    tables = (table(results, settings, methods) for table in (_table_2, _attacks))
    text = "\n".join(_markdown(rows) for rows in tables)
    storage.write_bytes(out / "tables.md", text.encode(), private=False)
    return text


def _values(results: pd.DataFrame, setting: str, method: str, run: str, key: str) -> np.ndarray:
    """Return one figure of every seed that was run."""
    chosen = (results[["setting", "method", "run"]] == [setting, method, run]).all(axis=1)
    return results[chosen].reindex(columns=[key])[key].dropna().to_numpy(float)


def _percent(values: np.ndarray) -> str:
    spread = f" ± {100 * values.std():.1f}" if len(values) > 1 else ""
    return f"{100 * values.mean():.1f}{spread}" if len(values) else "-"


def _title(name: str) -> str:
    return f"{RECIPES[SETTINGS[name].data].title}, {len(SETTINGS[name].sizes)} parties"


def _table_2(results: pd.DataFrame, settings: list[str], methods: list[str]) -> list[list[str]]:
    rows = [["clean accuracy (the paper's)", *(METHODS[method] for method in methods)]]
    for name in settings:
        published = dict(zip(PAPER_METHODS, SETTINGS[name].published, strict=False))
        cells = [
            _percent(_values(results, name, method, "clean", "accuracy"))
            + (f" ({published[method]:.1f})" if method in published else "")
            for method in methods
        ]
        rows.append([_title(name), *cells])
    return rows


def _attacks(results: pd.DataFrame, settings: list[str], methods: list[str]) -> list[list[str]]:
    rows = [["setting", "method", *(title for title, _, _ in _COLUMNS), "epochs", "seeds"]]
    for name in settings:
        for method in methods:
            own = results[(results["setting"] == name) & (results["method"] == method)]
            if len(own):
                cells = [_percent(_values(own, name, method, *column[1:])) for column in _COLUMNS]
                seeds = ", ".join(map(str, sorted(set(own["seed"]))))
                rows.append(
                    [_title(name), METHODS[method], *cells, str(own["epochs"].max()), seeds]
                )
    return rows


def _markdown(rows: list[list[str]]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _figure(results: pd.DataFrame, settings: list[str], methods: list[str]) -> Figure:
    figure = Figure(figsize=(12.5, 0.9 + 2.4 * len(settings)), layout="constrained")
    grid = figure.subplots(len(settings), len(_PANELS), sharey=True, squeeze=False)
    for row, name in zip(grid, settings, strict=True):
        row[0].set_ylabel(f"{_title(name)} (%)")
        for axes, (title, run, key) in zip(row, _PANELS, strict=True):
            axes.set_title(title if name == settings[0] else "", fontsize=10)
            _bars(axes, {method: _values(results, name, method, run, key) for method in methods})
            unattacked = "backdoor" if key.startswith("backdoor") else "accuracy"
            if len(line := _values(results, name, "vanilla", "clean", unattacked)):
                axes.axhline(
                    100 * line.mean(), ls="--", color="#0072b2", label=_UNATTACKED, zorder=0
                )
    pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in grid.flat)
    found = {label: handle for pair in pairs for handle, label in pair}
    legend = {label: found[label] for label in (*METHODS.values(), _UNATTACKED) if label in found}
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=7, frameon=False)
    return figure


def _bars(axes: Axes, values: dict[str, np.ndarray]) -> None:
    colours = dict(zip(METHODS, _COLOURS, strict=True))
    for place, (method, seeds) in enumerate(values.items()):
        if len(seeds):
            spread = 100 * seeds.std() if len(seeds) > 1 else None
            bar = axes.bar(
                place, 100 * seeds.mean(), yerr=spread, color=colours[method], label=METHODS[method]
            )
            axes.bar_label(bar, fmt="%.0f", fontsize=9)
        else:
            axes.text(place, 3, "not run", ha="center", rotation=90, color="grey", fontsize=8)
    axes.set(xlim=(-0.6, len(values) - 0.4), ylim=(0, 108), xticks=[])
    axes.spines[["top", "right"]].set_visible(False)
