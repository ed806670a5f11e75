"""Check what `simulations.deployment.lifecycle` saw, on the stores that its processes left."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from flwr.clientapp import ClientApp
from sklearn import metrics

from flwr_vfl import Job, predict_on_grid
from flwr_vfl.clients.app import add_file_handlers
from flwr_vfl.data.labels.splitting import TEST
from flwr_vfl.deployment import label_holder
from flwr_vfl.deployment.label_holder import DEFAULT_FILE, LabelHolderFile
from flwr_vfl.prediction.endpoint.settings import EndpointSettings
from flwr_vfl.settings import read_toml
from flwr_vfl.simulation.job import rows_of
from flwr_vfl.simulation.runtimes.local import LocalGrid
from flwr_vfl.store import storage
from flwr_vfl.store.layout import HolderStore
from simulations.deployment.traffic import Call
from simulations.federations import print_row

FIRST, SECOND, THIRD, LATER = "first", "second", "third", "later"
QUIET, RETRAINING, DOWN = "nothing else", "retrain", "known to be down:"

_TOLERANCE = 1e-5
_WHOLE_SHARE = 0.95


def check_calls(calls: Sequence[Call], deployment: Path) -> bool:
    """Print the calls by phase, and return whether they were answered rightly and in time."""
    phases: dict[str, list[Call]] = defaultdict(list)
    for call in calls:
        phases[call.phase].append(call)
    times = {p: np.percentile([c.seconds for c in own], [50, 95]) for p, own in phases.items()}
    print()
    print_row(["during", "calls", "answers", "all partners", "median s", "95th percentile s"])
    for phase, own in phases.items():
        kinds = Counter(f"{call.status} {call.body.get('model', '')}".strip() for call in own)
        answers = ", ".join(f"{count} of {kind}" for kind, count in kinds.items())
        seconds = (f"{time:.1f}" for time in times[phase])
        print_row([phase, len(own), answers, f"{_whole(own):.0%}", *seconds])
    answered = [call for call in calls if call.row]
    lost = sum(not call.row and not call.is_excused for call in calls)
    wrong, whole = _wrong(answered, deployment), _whole(phases[RETRAINING])
    delay = max((times[p] - times[QUIET]).max() for p in phases if p.startswith(DOWN))
    print()
    findings = {
        f"{lost} of {len(calls)} calls got neither a score nor a 503 naming a dead party": not lost,
        f"{wrong} of {len(answered)} scores differ from a batch prediction's": not wrong,
        f"{whole:.1%} of calls during the retraining had all partners": whole >= _WHOLE_SHARE,
        f"With a party known to be down, calls took {delay:+.1f} s against the usual": delay <= 1,
    }
    return _report(findings)


def check_evaluation(first: Job, second: Job) -> bool:
    """Return whether ``evaluate`` gave what scikit-learn does on the files of predictions."""
    path = first.out / "label-holder" / DEFAULT_FILE
    store = HolderStore(path.with_name("store"))
    result = storage.load_json(store.prediction(SECOND, LATER).with_suffix(".json"), "comparison")
    # The split is drawn again from the seed, and not read from the store as evaluate does.
    splits = [rows_of(job) for job in (first, second)]
    learnt = {id_ for rows in splits for id_ in rows.ids[rows.split.numpy() != TEST]}
    labels = pd.read_csv(second.labels, dtype={"id": str})
    labels, gaps, aucs = labels[~labels["id"].isin(learnt)], [], []
    for model, key in ((SECOND, "scores"), (FIRST, "against")):
        keys = read_toml(path) | {"model": model, "dataset": LATER, "pins": {}}
        label_holder.predict(_grid(first.out), LabelHolderFile.parse(keys, str(path)), path)
        frame = labels.merge(pd.read_csv(store.prediction(model, LATER), dtype={"id": str}))
        truth, chance = frame[second.target], frame["probability"]
        expected = {
            "auc": metrics.roc_auc_score(truth, chance),
            "pr_auc": metrics.average_precision_score(truth, chance),
            "log_loss": metrics.log_loss(truth, chance),
            "accuracy": metrics.accuracy_score(truth, frame["prediction"]),
        }
        gaps += [abs(result[key][name] - value) for name, value in expected.items()]
        aucs.append(f"{result[key]['auc']:.4f}")
    low, high = result["difference_intervals"]["auc"]
    print(f"AUC {' against '.join(aucs)}, a difference of {low:+.4f} to {high:+.4f}.")
    taken, unseen = result["rows"], len(labels)
    findings = {
        f"evaluate took {taken} rows, and neither model learnt from {unseen}": taken == unseen,
        f"evaluate is within {max(gaps):.1e} of scikit-learn": max(gaps) <= _TOLERANCE,
    }
    return _report(findings)


def check_joining(deployment: Path) -> bool:
    """Return whether the third model added a partner, and spent nothing of the others' budgets."""
    store = HolderStore(deployment / "label-holder" / "store")
    before, after = (
        storage.load_json(store.model(name).metrics, "metrics")["privacy"]["parties"]
        for name in (SECOND, THIRD)
    )
    counts = ", ".join(f"{party} {own['trainings']}" for party, own in after.items())
    is_kept = before.items() < after.items()
    return _report({f"Trainings by party after one joined: {counts}": is_kept})


def _report(findings: dict[str, bool]) -> bool:
    for text, holds in findings.items():
        print(f"{'ok' if holds else 'FAILED':7}{text}.")
    return all(findings.values())


def _whole(calls: Sequence[Call]) -> float:
    """Return the share of `calls` that got all partners' answers within the default deadline."""
    deadline = EndpointSettings().deadline
    return float(np.mean([c.row.get("missing") == "" and c.seconds <= deadline for c in calls]))


def _wrong(calls: Sequence[Call], deployment: Path) -> int:
    """Count the answers that a batch with the same model and parties does not give."""
    groups: dict[tuple[str, str], list[Call]] = defaultdict(list)
    for call in calls:
        groups[call.body["model"], call.row["missing"]].append(call)
    wrong = 0
    for (model, missing), own in groups.items():
        expected = predict_on_grid(
            _grid(deployment),
            store=deployment / "label-holder" / "store",
            rows=sorted({call.id for call in own}),
            model=model,
            dataset=LATER,
            without=[party for party in missing.split("|") if party],
        ).set_index("id")
        wrong += sum(
            (call.row["id"], call.row["prediction"]) != (call.id, expected["prediction"][call.id])
            or not abs(call.row["probability"] - expected["probability"][call.id]) <= _TOLERANCE
            for call in own
        )
    return wrong


def _grid(deployment: Path) -> LocalGrid:
    """Return the deployment's parties in this process."""
    files = sorted(deployment.glob("parties/*/party.toml"))
    app = add_file_handlers(ClientApp(), lambda c: files[int(c.node_config["partition-id"])])
    return LocalGrid(app, len(files))
