"""``flwr-vfl predict``."""

from pathlib import Path
from typing import Annotated

from typer import Option

from flwr_vfl.cli import options
from flwr_vfl.cli.console import printable
from flwr_vfl.errors import InputError


def predict(
    folder: options.Folder,
    out: Annotated[Path, Option(metavar="FILE.csv", help="Where to write the predictions.")],
    party: options.Parties = None,
    rows: Annotated[
        Path | None,
        Option(metavar="FILE", help="The ids to score, with the label holder's own features."),
    ] = None,
    certify: Annotated[
        bool, Option("--certify", help="Prove, row by row, what no liar could change.")
    ] = False,
    explain: Annotated[
        bool, Option("--explain", help="Add each party's points, and the weightiest reasons.")
    ] = False,
    id_: options.Id = None,
    threshold: options.Threshold = None,
    device: options.Device = None,
    set_: options.Set = None,
) -> None:
    """Score new rows. Parties or rows that are absent are named in the output."""
    files = options.party_files(party)
    if not files:
        raise InputError("Give at least one party's file with --party.")
    if out.is_dir() or any(
        file and out.resolve() == file.resolve() for file in (rows, *files.values())
    ):
        raise InputError(f"{out} is a folder or one of the inputs. Choose another file for --out.")
    if out.suffix.lower() in (".parquet", ".xlsx", ".tsv", ".gz", ".json", ".npz"):
        raise InputError(f"{out}: predictions are written as CSV. Give --out a .csv file.")
    keys = options.given(
        set_,
        parties={name: {"data": file} for name, file in files.items()},
        certify=certify,
        explain=explain,
        id=id_,
        threshold=threshold,
        device=device,
    )
    from flwr_vfl.data.writing import csv_bytes
    from flwr_vfl.simulation import prediction
    from flwr_vfl.store import storage

    frame = prediction.predict(folder, keys.pop("parties"), **{"rows": rows} | keys)
    storage.write_bytes(out, csv_bytes(frame), private=False)
    print(f"Wrote {len(frame):,} predictions to {out}")
    if empty := frame["prediction"].isna().sum():
        print(f"Empty: {empty:,} rows")
    for column, title in (("missing", "Missing"), ("failed", "Failed"), ("suspects", "Suspected")):
        counts = frame[column][frame[column] != ""].str.split("|").explode().value_counts()
        if len(counts):
            listed = ", ".join(f"{name} on {count:,} rows" for name, count in counts.items())
            print(printable(f"{title}: {listed}"))
    if "certified" in frame:
        print(f"Certified: {frame['certified'].mean():.1%} of rows")
