"""XGBoost's vertical federated mode, with one process for its server and one for each party.

It needs Linux and ``pip install xgboost==2.1.4``. The server listens on every interface, and
the bytes are the loopback interface's, so run it in a network namespace of its own.
"""

import multiprocessing
import resource
import socket
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from flwr_vfl.data.labels.splitting import TEST, TRAIN
from simulations.scorecards.pooled import Pooled

_SETTINGS = {"objective": "binary:logistic", "tree_method": "hist", "max_depth": 4, "eta": 0.1}
_TREES = 100


def federated_xgboost(pooled: Pooled) -> tuple[float, float, int]:
    """Return the test score, the CPU seconds of all sides without imports, and the bytes sent."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    context, count = multiprocessing.get_context("spawn"), len(pooled.tables)
    ready = context.SimpleQueue()
    server = context.Process(target=_serve, args=(count, port, ready))
    server.start()
    try:
        seconds, sent = -ready.get(), -_loopback_bytes()
        with ProcessPoolExecutor(count, context) as workers:
            futures = [workers.submit(_work, pooled, rank, port) for rank in range(count)]
            results = [future.result() for future in futures]
        sent += _loopback_bytes()
        seconds += sum(spent for _, spent in results) - _children_seconds()
    finally:
        server.kill()
        server.join()
    return pooled.score(results[0][0]), seconds + _children_seconds(), sent


def _serve(count: int, port: int, ready: "multiprocessing.SimpleQueue[float]") -> None:
    import xgboost.federated

    ready.put(time.process_time())
    xgboost.federated.run_federated_server(count, port)


def _work(pooled: Pooled, rank: int, port: int) -> tuple[np.ndarray, float]:
    """Train as the party `rank`. The first one also holds the labels."""
    import xgboost

    table, began = pd.get_dummies(pooled.tables[rank]).to_numpy(np.float32), time.process_time()
    with xgboost.collective.CommunicatorContext(
        dmlc_communicator="federated",
        federated_server_address=f"127.0.0.1:{port}",
        federated_world_size=len(pooled.tables),
        federated_rank=rank,
    ):
        train, test = (
            xgboost.DMatrix(
                table[pooled.split == part],
                pooled.targets[pooled.split == part] if rank == 0 else None,
                data_split_mode=xgboost.core.DataSplitMode.COL,
            )
            for part in (TRAIN, TEST)
        )
        predicted = xgboost.train(_SETTINGS | {"nthread": 1}, train, _TREES).predict(test)
    return predicted, time.process_time() - began


def _children_seconds() -> float:
    """Return the CPU seconds of the child processes that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _loopback_bytes() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return int(next(line for line in lines if line.strip().startswith("lo:")).split()[1])
