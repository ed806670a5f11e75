"""``flwr-vfl new``, ``register``, ``run``, ``serve`` and ``log``: the commands of a deployment."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from flwr_vfl.cli import options
from flwr_vfl.cli.console import print_notes, print_table, printable
from flwr_vfl.cli.train import described_job
from flwr_vfl.errors import VflError

if TYPE_CHECKING:
    from flwr_vfl.simulation.job import Job

_SIMULATED_ONLY = {"runtime", "seed", "party_cpus", "party_gpus", "server_gpus"}
_MODEL_DIGITS = 8

Connection = Annotated[str | None, Argument(help="A connection in Flower's config.")]


@options.with_flags_of(described_job)
def new(
    job: "Job",
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the deployment.")],
    superlink: Annotated[
        str, Option(metavar="HOST:PORT", help="Where the parties reach the label holder.")
    ] = "127.0.0.1:8000",
) -> None:
    """Write a Flower App and each side's settings for a job, and print each side's commands."""
    from flwr_vfl.deployment.scaffold import write_deployment
    from flwr_vfl.flower import require

    commands = write_deployment(job, superlink)
    print(f"Wrote {out}. Its README.md repeats what follows.\n\n{commands}", end="")
    if unused := sorted(job.model_fields_set & _SIMULATED_ONLY):
        print_notes([f"Left out, since only a simulation uses them: {', '.join(unused)}."])
    try:
        require("the commands of flwr-vfl new", "start your SuperLink and SuperNodes as you do now")
    except VflError as error:
        print_notes([str(error)])


def register(
    party: Annotated[str, Argument(metavar="NAME", help="The party's name.")],
    key: Annotated[Path, Argument(metavar="KEY.pub", help="The public key that it sent.")],
    superlink: Connection = None,
    file: Annotated[
        Path,
        Option(metavar="TOML", envvar="FLWR_VFL_LABEL_HOLDER", help="The label holder's file."),
    ] = Path("label-holder/label-holder.toml"),
) -> None:
    """Register a party's key with the SuperLink, and pin the party's name to that node."""
    from flwr_vfl.deployment import registration

    node = registration.register(party, key, superlink, file)
    print(printable(f"Registered SuperNode {node}, and pinned '{party}' to it in {file}."))


def run(
    app: Annotated[str, Argument(help="The folder of the Flower App.")] = ".",
    superlink: Connection = None,
    run_config: Annotated[
        list[str] | None,
        Option("--run-config", "-c", metavar="'KEY=VALUE ...'", help="As for flwr run."),
    ] = None,
    federation: Annotated[str | None, Option(metavar="ID", help="As for flwr run.")] = None,
) -> None:
    """Like flwr run --stream, but fail with the reason if the run fails."""
    from flwr_vfl.deployment.submission import submit

    passed = [f"--run-config={config}" for config in run_config or []]
    passed += [f"--federation={federation}"] if federation else []
    submit(app, superlink, passed, lambda line: print(printable(line), flush=True))


def serve(
    file: Annotated[Path, Argument(metavar="PARTY.toml", help="The party's own settings.")],
    port: Annotated[int, Option(min=1, max=65535, help="The SuperNode's own --port.")] = 9094,
    superexec_auth_secret_file: Annotated[
        Path | None,
        Option(metavar="FILE", help="The SuperNode's. Default: node-secret beside PARTY.toml."),
    ] = None,
) -> None:
    """Answer for a SuperNode with --isolation process, running only the code installed here."""
    from flwr_vfl.flower import require

    require("flwr-vfl serve", "start the SuperNode with --node-config, to run the submitted code")
    from flwr_vfl.deployment.serving import serve_party

    serve_party(file, port, superexec_auth_secret_file)


def log(
    party: Annotated[Path, Argument(metavar="PARTY.toml|STORE", help="The party, or its store.")],
) -> None:
    """Show what a party was asked, what it released, and what it refused. Times are UTC."""
    from flwr_vfl.clients.releases import bits_revealed, queries, refusals, releases, store_at

    store = store_at(party)
    print_table(
        ("asked from", "until", "times", "to", "data set", "ids asked"),
        [
            (
                *(_clock(group.first), _clock(group.last), f"{group.times:,}"),
                *(group.purpose, group.dataset, f"{group.ids:,}"),
            )
            for group in queries(store)
        ],
        left=5,
    )
    print_table(
        (
            "released from",
            "until",
            "model",
            "rows of",
            "times",
            "embeddings",
            "width",
            "noise",
            "bits each",
        ),
        [
            (
                *(_clock(group.first), _clock(group.last), group.model[:_MODEL_DIGITS]),
                *(group.phase, f"{group.times:,}", f"{group.rows:,}", group.width, group.noise),
                "-" if group.bits is None else f"{group.bits:.3g}",
            )
            for group in releases(store)
        ],
        left=4,
    )
    if (bound := bits_revealed(store)) is None:
        print("Rows have left as real numbers, so no number of bits bounds what they reveal.")
    elif bound[0]:
        print(
            f"Under 'levels' and 'reason_codes', {bound[0]} released version(s) reveal at most "
            f"{bound[1]:.3g} bits about a row that none of them was trained on."
        )
    for entry, times in refusals(store):
        lines = entry["detail"].strip().splitlines()
        detail = lines[-1] if lines[0].startswith("Traceback") else " ".join(lines)
        when = f"{times:,} times until" if times > 1 else "at"
        print(printable(f"Refused {entry['request']} {when} {_clock(entry['time'])}: {detail}"))
    print_notes(dict.fromkeys(entry["text"] for entry in store.read_log("note")))


def _clock(time: str) -> str:
    return time.replace("T", " ").removesuffix("+00:00")
