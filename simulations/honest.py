"""What the default defence costs on tables when every party is honest."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score, r2_score, roc_auc_score

from flwr_vfl import Job, predict
from flwr_vfl.attacks import Scale
from flwr_vfl.data.labels.splitting import TEST
from flwr_vfl.simulation.job import rows_of
from simulations.federations import arguments, federation, print_row, trained

_CUTS = ("credit", "bank", "housing", "credit-4000", "bank-4000", "housing-4000", "credit-own")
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


def prepare(data: Path, work: Path, cut: str, seed: int) -> Run:
    """Train both models. A sample's labels are drawn anew for each seed."""
    name, _, variant = cut.partition("-")
    keys = federation(data, name)
    labels = _read(keys["labels"])
    if variant == "own":
        labels = labels.merge(_read(keys["parties"]["profile"]))
        keys["parties"] = {"bureau": keys["parties"]["bureau"]}
    elif variant:
        labels = labels.sample(int(variant), random_state=seed)
    keys |= {"labels": labels} if variant else {}
    folders = {defense: work / f"{cut}-{defense}-{seed}" for defense in _DEFENSES}
    for defense, folder in folders.items():
        trained(folder, keys, defense=defense, seed=seed)
    rows = rows_of(Job.parse(keys | {"out": work, "seed": seed}, cut))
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


def drift(runs: list[Run]) -> None:
    """Print what each model of bank loses when every call lasts half as long again."""
    calls = _read(runs[0].parties["calls"])
    calls["duration"] *= 1.5
    for defense in _DEFENSES:
        before, after = (
            mean(scores(run.scored(defense, **changed))["PR-AUC"] for run in runs)
            for changed in ({}, {"calls": calls})
        )
        print(f"bank, {defense}: PR-AUC {before:.4f}, and with duration x1.5 {after:.4f}")


def _read(file: Path) -> pd.DataFrame:
    return pd.read_csv(file, dtype={"id": str})


def main() -> None:
    """Run the benchmark."""
    options = arguments(__doc__, _CUTS).parse_args()
    top = [f"top 1% of {defense}: probability, rate (rows)" for defense in _DEFENSES]
    print_row(["data", *_DEFENSES, *top, "rows with a suspect", "named at x100"])
    runs = {}
    for cut in options.only:
        runs[cut] = [prepare(options.data, options.work, cut, seed) for seed in options.seeds]
        print_row([cut, *cells(runs[cut])])
    if "bank" in runs:
        drift(runs["bank"])


if __name__ == "__main__":
    main()
