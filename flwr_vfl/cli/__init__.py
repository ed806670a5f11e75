"""The ``flwr-vfl`` command. Each command imports what it needs, so that ``--help`` is quick."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from flwr_vfl.cli.audit import audit
from flwr_vfl.cli.check import check
from flwr_vfl.cli.console import printable, show_progress
from flwr_vfl.cli.demo import demo
from flwr_vfl.cli.deployment import log, new, register, run, serve
from flwr_vfl.cli.endpoint import endpoint
from flwr_vfl.cli.evaluate import evaluate
from flwr_vfl.cli.explain import explain
from flwr_vfl.cli.predict import predict
from flwr_vfl.cli.train import train
from flwr_vfl.cli.upkeep import forget, models
from flwr_vfl.errors import VflError, explain_memory

app = typer.Typer(
    help="Vertical federated learning on Flower.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"flwr-vfl {version('flwr-vfl')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


_MODELLING = demo, check, train, predict, evaluate, endpoint, audit, explain
for command in (*_MODELLING, new, register, run, serve, log, models, forget):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    """Run a command. A user's mistake is one message and exit status 2."""
    try:
        with show_progress(), explain_memory():
            app(arguments, prog_name="flwr-vfl")
    except VflError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        raise SystemExit(2) from None
