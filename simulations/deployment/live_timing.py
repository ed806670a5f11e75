"""The ServerApp of `simulations.deployment.live` that times calls beside empty exchanges."""

import json
import random
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from flwr.app import Context, Message
from flwr.serverapp import Grid, ServerApp

from flwr_vfl import Predictor
from flwr_vfl.protocol.envelope import HELLO, seal

RESULT = "timings.json"
DATASETS = ("train", "million")

_SUPERNODE_PAUSE_SECONDS = 3
_POLL_SECONDS = 0.05
_PREFETCHED = 300

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Write the seconds of each call, by kind. ``plan.json`` has the ids and the count."""
    plan, seconds = json.loads(Path("plan.json").read_text()), defaultdict(list)
    ids, draws = iter(plan["ids"]), random.Random(0)

    def timed(kind: str, call: Callable[[], object]) -> None:
        began = time.perf_counter()
        call()
        seconds[kind].append(time.perf_counter() - began)
        Path(RESULT).write_text(json.dumps(seconds))

    def score(predictor: Predictor, id_: str | None = None) -> None:
        if predictor.predict([id_ or next(ids)])["missing"][0]:
            raise SystemExit("A party is missing.")

    calls = {"empty exchange": partial(_empty_exchange, grid, list(grid.get_node_ids()))}
    for dataset in DATASETS:
        predictor = Predictor.on_grid(grid, store="store", dataset=dataset, patience=900)
        timed(f"first call, {dataset}", call := partial(score, predictor))
        calls[f"new id, {dataset}"] = call
    for _ in range(plan["calls"]):
        for kind, call in draws.sample(list(calls.items()), len(calls)):
            # Or every call would come at the same moment of the SuperNodes' pause.
            time.sleep(draws.uniform(0, _SUPERNODE_PAUSE_SECONDS))
            timed(kind, call)
    cached = Predictor.on_grid(grid, store="store", cache_seconds=3600)
    cached.prefetch(known := [next(ids) for _ in range(_PREFETCHED)])
    for id_ in known:
        timed("cached id", partial(score, cached, id_))


def _empty_exchange(grid: Grid, nodes: list[int]) -> None:
    waiting = set(grid.push_messages([Message(seal({}, {}), node, HELLO) for node in nodes]))
    while waiting := waiting - {
        reply.metadata.reply_to_message_id for reply in grid.pull_messages(waiting)
    }:
        time.sleep(_POLL_SECONDS)
