"""``flwr-vfl train``."""

from collections.abc import Container
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from flwr_vfl.cli import options
from flwr_vfl.cli.console import print_notes, print_table, printable

if TYPE_CHECKING:
    from flwr_vfl.simulation.job import Job

_MOSTLY_COMPLETE = 0.8
# Of an equal share of the rows.
_RARE = 0.25
_PATTERNS_SHOWN = 16


def described_job(
    job: options.JobFile = None,
    labels: options.Labels = None,
    target: options.Target = None,
    id_: options.Id = None,
    party: options.Parties = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The folder for the model.")] = None,
    base: Annotated[
        Path | None, Option(metavar="DIR", help="Keep this model's parties, and train only others.")
    ] = None,
    defense: Annotated[str | None, Option(metavar="rvfr|none", help="Default: rvfr.")] = None,
    scorecard: options.Scorecard = False,
    max_influence: options.MaxInfluence = None,
    runtime: Annotated[str | None, Option(metavar="local|ray", help="Default: local.")] = None,
    seed: Annotated[int | None, Option(help="Derive every side's secret from it.")] = None,
    task: Annotated[str | None, Option(metavar="binary|multiclass|regression")] = None,
    positive: Annotated[str | None, Option(metavar="CLASS", help="Default: sorts last.")] = None,
    threshold: options.Threshold = None,
    split_column: Annotated[
        str | None, Option(metavar="COLUMN", help="Says train, validation or test, or holds dates.")
    ] = None,
    rounds: Annotated[int | None, Option(help="The most epochs of the epoch schedule.")] = None,
    liars: Annotated[int | None, Option(help="How many parties may lie. Default: 1.")] = None,
    trusted: Annotated[list[str] | None, Option(metavar="NAME", help="Never lies.")] = None,
    gradient_epsilon: Annotated[
        str | None, Option(metavar="ε|off", help="Each party's budget. Default: 3.")
    ] = None,
    label_epsilon: Annotated[float | None, Option(help="Also flip labels, at this ε.")] = None,
    privacy: Annotated[
        str | None, Option(metavar="off|moderate|strict", help="Every party's release limits.")
    ] = None,
    normalize_ids: options.NormalizeIds = False,
    device: options.Device = None,
    party_cpus: Annotated[float | None, Option(help="On Ray, CPUs per party.")] = None,
    party_gpus: Annotated[float | None, Option(help="On Ray, GPU share per party.")] = None,
    server_gpus: Annotated[float | None, Option(help="On Ray, the server's GPU share.")] = None,
    set_: options.Set = None,
) -> "Job":
    """Return the job that the flags of ``train`` and ``new`` describe."""
    keys = options.given(
        set_,
        labels=labels,
        target=target,
        id=id_,
        parties={name: {"data": file} for name, file in options.party_files(party).items()},
        party=options.given(privacy=privacy),
        out=out,
        base=base,
        defense=defense,
        scorecard=scorecard,
        max_influence=max_influence,
        runtime=runtime,
        seed=seed,
        task=task,
        positive=positive,
        threshold=threshold,
        split_column=split_column,
        rounds=rounds,
        liars=liars,
        trusted=trusted,
        gradient_epsilon=gradient_epsilon,
        label_epsilon=label_epsilon,
        normalize_ids=normalize_ids,
        device=device,
        party_cpus=party_cpus,
        party_gpus=party_gpus,
        server_gpus=server_gpus,
    )
    return options.job_from(job, keys)


@options.with_flags_of(described_job)
def train(described: "Job") -> None:
    """Train on a labels file and one file per party, with every side simulated."""
    from flwr_vfl.simulation.training import run_job

    print_summary(run_job(described))
    print(f"The model is in {described.out}")


def print_summary(metrics: dict[str, Any]) -> None:
    """Print what a training achieved and what it cost."""
    from flwr_vfl.models.task import HEADLINES, METRIC_NAMES

    headline = HEADLINES[metrics["task"]]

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
    _print_test_scores(metrics, headline)
    for name, party in metrics["parties"].items():
        if "check" in party:
            print(printable(f"{name}: {party['check']}"))
    _print_privacy(metrics.get("privacy"))
    cost = f"{metrics['bytes'] / 1e6:,.1f} MB, {metrics['seconds']:.0f} s"
    print(f"Cost: {metrics['exchanges']:,} exchanges, {cost}")
    print_notes(metrics["notes"])


def _print_privacy(privacy: dict[str, Any] | None) -> None:
    if not privacy:
        return

    def epsilon(value: float | None) -> str:
        return "unbounded" if value is None else f"{value:.3g}"

    rows = [
        (
            name,
            epsilon(privacy["gradient_epsilon"]),
            party["trainings"],
            epsilon(party["total_epsilon"]),
            "real numbers" if party["bits_per_row"] is None else f"{party['bits_per_row']:.1f}",
        )
        for name, party in privacy["parties"].items()
    ]
    print_table(("party", "labels' ε now", "trainings", "ε of all", "bits sent per row"), rows)


def _print_test_scores(metrics: dict[str, Any], headline: str) -> None:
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
    if ends := metrics.get("test_intervals", {}).get(headline):
        print(f"  95% interval of {METRIC_NAMES[headline]}: {ends[0]:.3f} to {ends[1]:.3f}")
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
