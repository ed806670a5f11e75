"""``flwr-vfl evaluate``."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from flwr_vfl.cli import options
from flwr_vfl.cli.console import print_table, printable
from flwr_vfl.errors import InputError


def evaluate(
    folder: options.Folder,
    labels: Annotated[Path, Option(metavar="FILE", help="The ids, the target, any own features.")],
    party: options.Parties = None,
    against: Annotated[
        Path | None, Option(metavar="OTHER_DIR", help="A second model, to compare with.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.json", help="Where to write the figures.")
    ] = None,
    id_: options.Id = None,
    threshold: options.Threshold = None,
    device: options.Device = None,
    set_: options.Set = None,
) -> None:
    """Score a model on labelled rows that it did not learn from, alone or against another."""
    if not (files := options.party_files(party)):
        raise InputError("Give at least one party's file with --party.")
    if out and out.suffix.lower() != ".json":
        raise InputError(f"{out}: the figures are written as JSON. Give --out a .json file.")
    keys = options.given(
        set_,
        parties={name: {"data": file} for name, file in files.items()},
        labels=labels,
        against=against,
        id=id_,
        threshold=threshold,
        device=device,
    )
    from flwr_vfl.evaluation.comparison import describe
    from flwr_vfl.simulation import evaluation
    from flwr_vfl.store import storage

    result = evaluation.evaluate(folder, keys.pop("parties"), **keys)
    titles = [str(own) for own in (folder, keys.get("against")) if own]
    _print_statistics(result, titles)
    for line in describe(result, titles):
        print(printable(line))
    if out:
        storage.save_json(out, "comparison", result)


def _print_statistics(result: Mapping[str, Any], titles: list[str]) -> None:
    from flwr_vfl.evaluation.statistics import STATISTIC_NAMES, figure

    headers, columns, intervals = titles, ["scores"], result["intervals"]
    if "against" in result:
        headers, columns = [*titles, "difference"], ["scores", "against", "difference"]
        intervals = result["difference_intervals"]
    rows = [
        (
            STATISTIC_NAMES[name],
            *(figure(result[column][name]) for column in columns),
            " to ".join(map(figure, intervals.get(name, ()))),
        )
        for name in result["scores"]
    ]
    print_table(("", *headers, "95% interval"), rows)
