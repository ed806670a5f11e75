"""The summary of a training, as the terminal shows it."""

from collections import defaultdict
from collections.abc import Container
from typing import Any

from rich.filesize import decimal

from flwr_vfl.cli.console import print_notes, print_table, printable

_MOSTLY_COMPLETE = 0.8
# Of an equal share of the rows.
_RARE = 0.25
_PATTERNS_SHOWN = 16


def print_summary(metrics: dict[str, Any]) -> None:
    """Print what a training achieved and what it cost."""
    from flwr_vfl.evaluation.diagnostics import checks_in_words
    from flwr_vfl.models.task import HEADLINES, METRIC_NAMES

    headline = HEADLINES[metrics["task"]]
    print(printable(_conclusion(metrics, headline, METRIC_NAMES[headline])))

    def score(scores: dict[str, float]) -> str:
        return f"{scores[headline]:.3f}" if headline in scores else "-"

    rows = [
        (
            name,
            f"{party['matched']:,}",
            f"{party['dropped']:,}",
            score(party.get("alone", {})),
            f"{party['flagged_in_training']:,}",
            f"{party['suspected']:.1%}" if "suspected" in party else "-",
        )
        for name, party in metrics["parties"].items()
    ]
    headers = ("party", "rows matched", "rows dropped", f"test {METRIC_NAMES[headline]} alone")
    together = ("all together", f"{metrics['rows']:,}", "", score(metrics["test"]), "", "")
    print_table((*headers, "flagged in training", "suspected in test"), [*rows, together])
    patterns, tested = metrics["by_presence"], metrics["split"]["test"]
    if patterns and patterns[0]["rows"] < _MOSTLY_COMPLETE * tested:
        print_table(
            ("parties present", "test rows", METRIC_NAMES[headline]),
            [
                (_who(p["present"], list(metrics["parties"])), f"{p['rows']:,}", score(p))
                for p in patterns[:_PATTERNS_SHOWN]
            ],
        )
    _print_test_scores(metrics)
    for sentence in checks_in_words(metrics):
        print(printable(sentence))
    _print_privacy(metrics.get("privacy"))
    cost = f"{decimal(metrics['bytes'])}, {metrics['seconds']:.0f} s"
    print(f"Cost: {metrics['exchanges']:,} exchanges, {cost}")
    print_notes(metrics["notes"])


def _conclusion(metrics: dict[str, Any], headline: str, name: str) -> str:
    """Return the test score beside the best party's alone, and whether there are warnings."""
    if headline not in metrics["test"]:
        text = f"The model is trained, but its test rows give no {name}."
    else:
        text = f"The model's test {name} is {metrics['test'][headline]:.3f}"
        if ends := metrics.get("test_intervals", {}).get(headline):
            text += f" (95% interval {ends[0]:.3f} to {ends[1]:.3f})"
        alone = {n: p.get("alone", {}).get(headline) for n, p in metrics["parties"].items()}
        known = {party: value for party, value in alone.items() if value is not None}
        if len(known) > 1:
            best = max(known, key=lambda party: known[party])
            text += f". The best party alone, {best}, gets {known[best]:.3f}"
        text += "."
    is_warned = any(note.startswith("Warning") for note in metrics["notes"])
    return text + " Read the warnings below." * is_warned


def _print_privacy(privacy: dict[str, Any] | None) -> None:
    if not privacy:
        return

    def epsilon(value: float | None) -> str:
        return "unbounded" if value is None else f"{value:.3g}"

    alike = defaultdict(list)
    for name, party in privacy["parties"].items():
        bits = "real numbers" if party["bits_per_row"] is None else f"{party['bits_per_row']:.1f}"
        alike[party["trainings"], epsilon(party["total_epsilon"]), bits].append(name)
    now = epsilon(privacy["gradient_epsilon"])
    rows = [
        ("each" if len(alike) == 1 and len(names) > 1 else ", ".join(names), now, *cells)
        for cells, names in alike.items()
    ]
    print_table(("party", "labels' ε now", "trainings", "ε of all", "bits sent per row"), rows)


def _print_test_scores(metrics: dict[str, Any]) -> None:
    from flwr_vfl.evaluation.statistics import STATISTIC_NAMES, figure
    from flwr_vfl.models.task import METRIC_NAMES

    def listed(scores: dict[str, float], names: Container[str]) -> list[str]:
        return [
            f"{STATISTIC_NAMES[k]} {figure(value)}" for k, value in scores.items() if k in names
        ]

    test = metrics["test"]
    scores = listed(test, METRIC_NAMES)
    if "certified" in metrics:
        scores.append(f"certified accuracy {metrics['certified']['accuracy']:.3f}")
    weighted = f", weighted by {printable(metrics['weight'])}" if metrics.get("weight") else ""
    print(f"Test ({metrics['split']['test']:,} rows{weighted}): {', '.join(scores) or 'no scores'}")
    if more := listed(test, test.keys() - METRIC_NAMES.keys()):
        print(f"  {', '.join(more)}")
    classes = sorted(metrics.get("by_class", []), key=lambda line: line["rows"])
    for line in classes[:_PATTERNS_SHOWN]:
        if line["rows"] < _RARE * metrics["split"]["test"] / len(classes):
            own = f"recall {line['recall']:.3f}, AUC against the rest {line['auc']:.3f}"
            print(printable(f"  The rare class '{line['class']}' ({line['rows']:,} rows): {own}"))
    if "loss" in metrics:
        link = "identity" if metrics["loss"] == "squared" else "log"
        print(f"  {metrics['loss']} loss, {link} link")
    if periods := metrics.get("periods"):
        spans = (f"{part} {first} to {last}" for part, (first, last) in periods.items())
        print(f"Split by date: {', '.join(spans)}")
    if plain := listed(metrics.get("test_uncorrected", {}), METRIC_NAMES):
        print(f"Without the defence's corrections: {', '.join(plain)}")


def _who(present: list[str], parties: list[str]) -> str:
    absent = [party for party in parties if party not in present]
    if len(absent) >= len(present):
        return ", ".join(present)
    return f"all but {', '.join(absent)}" if absent else "all"
