"""False alarms on honest batches, and how surely a shifted column is caught.

Each model is trained without a fifth of the rows, from which the batches are drawn. A party's
strongest column is the numeric one whose ranks correlate most with the target. With
``--weighted``, training keeps a fifth of the commonest class, with the weight 5.
"""

import logging
from collections.abc import Mapping
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import pandas as pd

from flwr_vfl import predict
from flwr_vfl.log import logger
from simulations.federations import arguments, federation, print_row, trained

BATCHES, ROWS, THINNING = 20, 2000, 5


def drift_warnings(out: Path, parties: Mapping[str, pd.DataFrame], rows: pd.DataFrame) -> list[str]:
    """Return the warnings about drift that scoring `rows` gives."""
    batch = {name: frame[frame["id"].isin(rows["id"])] for name, frame in parties.items()}
    logger.addHandler(handler := BufferingHandler(10_000))
    predict(out, batch, rows=rows)
    logger.removeHandler(handler)
    return [text for record in handler.buffer if "drift" in (text := record.getMessage())]


def strongest_column(frame: pd.DataFrame, target: pd.Series) -> str:
    """Return the column of `frame` that tells most about `target`, which is indexed by id."""
    numbers = frame.set_index("id").select_dtypes("number")
    return str(numbers.corrwith(target, method="spearman").abs().idxmax())


def measure(name: str, keys: dict[str, Any], out: Path, seed: int, **settings: Any) -> None:
    """Print one row for each party of a federation."""
    labels = pd.read_csv(keys["labels"], dtype={"id": str})
    parties = {p: pd.read_csv(file, dtype={"id": str}) for p, file in keys["parties"].items()}
    new = labels.sample(frac=0.2, random_state=seed)
    known = labels.drop(new.index)
    if "weight" in settings:
        is_common = known[keys["target"]] == known[keys["target"]].mode()[0]
        known = known.assign(weight=1 + (THINNING - 1) * is_common)
        known = known.drop(known[is_common].sample(frac=1 - 1 / THINNING, random_state=seed).index)
    trained(out, keys | {"labels": known}, seed=seed, **settings)
    target = labels.set_index("id")[keys["target"]].rank()
    batches = [new.sample(ROWS, random_state=n).drop(columns=target.name) for n in range(BATCHES)]
    alarms = sum(bool(drift_warnings(out, parties, rows)) for rows in batches)
    for party, frame in parties.items():
        column = strongest_column(frame, target)
        moved = frame.assign(**{column: frame[column] + frame[column].std() / 2})
        found = [drift_warnings(out, parties | {party: moved}, rows) for rows in batches[:5]]
        named = sum(any(f"'{party}'" in text for text in texts) for texts in found)
        others = sum(f"'{party}'" not in text for texts in found for text in texts)
        index = found[0][0].partition("PSI ")[2].split()[0] if found[0] else ""
        print_row([name, seed, f"{alarms} of {BATCHES}", party, column, named, others, index])


def main() -> None:
    """Measure the federations that the command line names."""
    parser = arguments(__doc__, ["credit", "bank", "housing"])
    parser.add_argument("--scorecard", action="store_true")
    parser.add_argument("--weighted", action="store_true")
    given = parser.parse_args()
    settings: dict[str, Any] = {"scorecard": True} if given.scorecard else {}
    settings |= {"weight": "weight"} if given.weighted else {}
    logger.setLevel(logging.WARNING)
    logger.propagate = False
    titles = "data, seed, false alarms, party, column, caught of 5, others named, PSI"
    print_row(titles.split(", "))
    for name in given.only:
        for seed in given.seeds:
            out = given.work / f"drift-{name}-{'-'.join(settings) or 'default'}-{seed}"
            measure(name, federation(given.data, name), out, seed, **settings)


if __name__ == "__main__":
    main()
