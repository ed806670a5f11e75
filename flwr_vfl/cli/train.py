"""``flwr-vfl train``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from flwr_vfl.cli import options
from flwr_vfl.cli.summary import print_summary

if TYPE_CHECKING:
    from flwr_vfl.simulation.job import Job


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
