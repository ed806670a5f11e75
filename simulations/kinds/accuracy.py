"""Test scores of default trainings on free text, an event log and folders of images."""

from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
from PIL import Image

from flwr_vfl import Job, Party, predict
from flwr_vfl.simulation.job import rows_of
from simulations.federations import arguments, print_row, trained
from simulations.rvfr_paper.samples import load_cifar
from simulations.scorecards.pooled import Pooled, pooled_lightgbm

_UNTIL = "1997-10-01"
_IMAGES = 10_000


def sms(data: Path, work: Path, seeds: list[int], encoder: str | None) -> None:
    """Print the AUC of each seed on the spam messages, with n-grams and with the `encoder`."""
    for name in dict.fromkeys((None, encoder)):
        party = Party(data=data / "carrier.csv", text_encoder=name)
        keys = {"labels": data / "labels.csv", "target": "kind", "parties": {"carrier": party}}
        runs = [trained(work / f"sms-{bool(name)}-{seed}", keys, seed=seed) for seed in seeds]
        _print("sms", name or "default", [run["test"]["auc"] for run in runs])


def cdnow(data: Path, work: Path, seeds: list[int]) -> None:
    """Print the AUC on the purchases, that of pooled trees, and the effect of later events."""
    log = pd.read_csv(data / "shop.csv", dtype={"id": str})
    past, common = log[log["date"] < _UNTIL], {"labels": data / "labels.csv", "target": "returned"}

    def run(source: object, name: str, seed: int) -> tuple[float, pd.DataFrame]:
        out, parties = (
            work / f"{name}-{seed}",
            {"shop": Party(data=source, time="date", until=_UNTIL)},
        )
        return trained(out, common, parties=parties, seed=seed)["test"]["auc"], predict(
            out, parties
        )

    def pooled(seed: int) -> float:
        rows = rows_of(
            Job.parse(common | {"parties": {"shop": log}, "out": work, "seed": seed}, "")
        )
        by_id = past.assign(
            age=(pd.Timestamp(_UNTIL) - pd.to_datetime(past["date"])).dt.days
        ).groupby("id")
        table = by_id.agg(
            recency=("age", "min"), frequency=("age", "size"), spend=("dollars", "sum")
        )
        known = Pooled([table.reindex(rows.ids)], rows.targets.numpy(), rows.split.numpy(), False)
        return pooled_lightgbm(known, stops_early=True)

    runs = [run(data / "shop.csv", "cdnow", seed) for seed in seeds]
    _print("cdnow", "default", [auc for auc, _ in runs])
    _print("cdnow", "pooled LightGBM", [pooled(seed) for seed in seeds])
    is_same = run(past, "cdnow-past", seeds[0])[1].equals(runs[0][1])
    print_row(["cdnow", "the same predictions without later events", is_same])


def write_halves(data: Path, folder: Path) -> None:
    """Write the first CIFAR-10 images as folders of left and right halves, and their labels."""
    images = load_cifar(data, download=False)[0]
    ids = [f"{row:05}" for row in range(_IMAGES)]
    for side, halves in zip(("left", "right"), np.split(images.values, 2, axis=2), strict=True):
        (folder / side).mkdir(parents=True, exist_ok=True)
        for id_, half in zip(ids, halves, strict=False):
            Image.fromarray(half).save(folder / side / f"{id_}.png")
    pd.DataFrame({"id": ids, "class": images.classes[:_IMAGES]}).to_csv(
        folder / "labels.csv", index=False
    )


def cifar10(data: Path, work: Path, seeds: list[int], encoder: str | None) -> None:
    """Print the accuracy on pixels and with the `encoder`, by default and by the epoch schedule."""
    if not (labels := work / "halves" / "labels.csv").exists():
        write_halves(data, labels.parent)
    keys = {
        "labels": labels,
        "target": "class",
        "parties": {s: labels.with_name(s) for s in ("left", "right")},
    }
    cases: dict[str, dict[str, object]] = {"default": {}}
    cases["epoch, cnn"] = {"schedule": "epoch", "party": {"bottom": "cnn"}}
    if encoder:
        cases["backbone"] = {"party": {"image_encoder": encoder}}
        cases["backbone, epoch"] = cases["backbone"] | {"schedule": "epoch"}
    for name, settings in cases.items():
        runs = [trained(work / f"cifar10-{name}-{s}", keys | settings, seed=s) for s in seeds]
        _print("cifar10", name, [run["test"]["accuracy"] for run in runs])


def _print(data: str, model: str, scores: list[float]) -> None:
    print_row([data, model, f"{mean(scores):.4f}", " ".join(f"{score:.4f}" for score in scores)])


def main() -> None:
    """Run the benchmark."""
    parser = arguments(__doc__, ["sms", "cdnow", "cifar10"])
    parser.add_argument("--text-encoder", help="a sentence encoder to compare")
    parser.add_argument("--image-encoder", help="a backbone to compare")
    options = parser.parse_args()
    print_row(["data", "model", "mean", "each seed"])
    if "sms" in options.only:
        sms(options.data / "sms", options.work, options.seeds, options.text_encoder)
    if "cdnow" in options.only:
        cdnow(options.data / "cdnow", options.work, options.seeds)
    if "cifar10" in options.only:
        cifar10(options.data / "cifar10", options.work, options.seeds, options.image_encoder)


if __name__ == "__main__":
    main()
