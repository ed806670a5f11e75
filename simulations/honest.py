"""What the default defence costs on tables when every party is honest."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score, r2_score, roc_auc_score

from flwr_vfl import Job, predict
from flwr_vfl.attacks import Scale
from flwr_vfl.data.labels.splitting import TEST
from flwr_vfl.simulation.job import rows_of
from simulations.federations import arguments, federation, print_row, trained

_TABLES = ("credit", "bank", "housing")
_DEFENSES = ("none", "rvfr")


@dataclass
class Run:
    """Both models of one federation and seed, with the test rows and their targets."""

    folders: dict[str, Path]
    parties: dict[str, Any]
    rows: pd.DataFrame
    truth: pd.Series

    def scored(self, defense: str, **changed: object) -> pd.DataFrame:
        """Return the test rows' predictions, with `changed` in place of those parties."""
        frame = predict(self.folders[defense], self.parties | changed, rows=self.rows)
        score = frame["prediction" if frame["probability"].isna().all() else "probability"]
        return frame.assign(score=score, truth=self.truth.to_numpy())


def prepare(data: Path, work: Path, name: str, seed: int) -> Run:
    """Train both models."""
    keys = federation(data, name)
    labels = pd.read_csv(keys["labels"], dtype={"id": str})
    folders = {defense: work / f"{name}-{defense}-{seed}" for defense in _DEFENSES}
    for defense, folder in folders.items():
        trained(folder, keys, defense=defense, seed=seed)
    rows = rows_of(Job.parse(keys | {"out": work, "seed": seed}, name))
    test = (rows.split == TEST).numpy()
    own = labels.set_index("id").loc[rows.ids[test]].drop(columns=keys["target"]).reset_index()
    return Run(folders, keys["parties"], own, pd.Series(rows.labels.values[test].ravel()))


def scores(frame: pd.DataFrame) -> dict[str, float]:
    """Return AUC and PR-AUC, or R²."""
    truth, score = frame["truth"], frame["score"]
    if frame["probability"].isna().all():
        return {"R²": r2_score(truth, score)}
    return {"AUC": roc_auc_score(truth, score), "PR-AUC": average_precision_score(truth, score)}


def calibration(frame: pd.DataFrame) -> str:
    """Return the mean probability, and the observed rate with two standard errors."""
    if frame.empty:
        return "no rows"
    error = 2 * np.sqrt((frame["score"] * (1 - frame["score"])).sum()) / len(frame)
    return f"{frame['score'].mean():.3f}, {frame['truth'].mean():.3f} ± {error:.3f} ({len(frame)})"


def cells(runs: list[Run]) -> Iterator[str]:
    """Yield one federation's row of the table."""
    frames = {defense: [run.scored(defense) for run in runs] for defense in _DEFENSES}
    for scored in frames.values():
        measured = pd.DataFrame(map(scores, scored)).mean()
        yield ", ".join(f"{name} {value:.4f}" for name, value in measured.items())
    if frames["rvfr"][0]["probability"].isna().all():
        yield from ("", "", "")
    else:
        for ranked_by in _DEFENSES:
            pairs = zip(frames["rvfr"], frames[ranked_by], strict=True)
            top = [own[by["score"] >= by["score"].quantile(0.99)] for own, by in pairs]
            yield calibration(pd.concat(top))
        yield calibration(pd.concat(frames["rvfr"]).query("suspects != ''"))
    named = []
    for party, file in runs[0].parties.items():
        liar = {party: {"data": file, "hooks": [Scale(factor=100)]}}
        told = pd.concat([run.scored("rvfr", **liar) for run in runs])
        named.append(told["suspects"][~told["missing"].str.contains(party)].str.contains(party))
    yield f"{min(rows.mean() for rows in named):.1%}"


def main() -> None:
    """Run the benchmark."""
    options = arguments(__doc__, _TABLES).parse_args()
    top = [f"top 1% of {defense}: probability, rate (rows)" for defense in _DEFENSES]
    print_row(["data", *_DEFENSES, *top, "rows with a suspect", "named at x100"])
    for name in options.only:
        runs = [prepare(options.data, options.work, name, seed) for seed in options.seeds]
        print_row([name, *cells(runs)])


if __name__ == "__main__":
    main()
