"""What each `gradient_epsilon` costs in score, and what it lets a party read of the labels."""

from typing import Any

from flwr_vfl.audit.privacy.cases import Case
from flwr_vfl.audit.privacy.replay import Replay, replay
from flwr_vfl.audit.privacy.sums import read_gradient, read_packed, read_sums
from flwr_vfl.log import logger

EPSILONS = (1.0, 3.0, 10.0)


def compare_budgets(case: Case, own: Replay, metric: str | None) -> dict[str, Any]:
    """Return a line for the job's own budget, for each of `EPSILONS` and for a clear gradient.

    `own` is the copy under the job's own budget. All copies share their split.
    """
    keys, lines = case.keys, []
    now, is_regression = keys["gradient_epsilon"], keys["task"] == "regression"
    for epsilon in (*sorted({*EPSILONS, now} - {"off"}), "off"):
        copy, is_current = own, epsilon == now
        if not is_current:
            logger.info("Trying gradient_epsilon = %s", epsilon)
            copy = replay(
                [s.uncapped() for s in case.subjects], keys | {"gradient_epsilon": epsilon}
            )
        parties = {
            name: read_gradient(capture, is_regression)
            if epsilon == "off"
            else read_sums(capture, noiseless=is_current)
            for name, capture in copy.captures.items()
        }
        line = {"epsilon": None if epsilon == "off" else epsilon, "is_current": is_current}
        lines.append(line | {"score": copy.test.get(metric or ""), "parties": parties})
    largest = max(case.subjects, key=len).name
    transcript, rows = own.captures[largest].transcript, len(own.captures[largest].rows)
    return {
        "lines": lines,
        "train_rows": transcript.train_rows,
        "new_rows": rows - transcript.train_rows,
        "packed": None if now == "off" else read_packed(own, largest, now),
    }
