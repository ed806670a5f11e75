"""flwr_vfl with its defaults, as one of the methods compared."""

import contextlib

from flwr.app import ArrayRecord
from flwr.serverapp import Grid

from flwr_vfl import Hook, HookContext, Job
from flwr_vfl.hooks.server import Blocks
from flwr_vfl.simulation.job import strategy_of
from flwr_vfl.simulation.parties import local_grid, party_node
from simulations.speed.workload import Clock, Reading, Workload, accuracy


class _GoalReachedError(Exception):
    """Ends a training from its ``evaluate_fn``."""


class _Observer(Hook):
    """Keeps the latest validation embeddings."""

    blocks: Blocks
    context: HookContext

    def on_embeddings(self, embeddings: Blocks, context: HookContext) -> Blocks:
        if context.phase == "validation":
            self.blocks, self.context = embeddings, context
        return embeddings


def undefended(workload: Workload, job: Job, grid: Grid | None = None) -> list[Reading]:
    """Train `job` until the goal, on `grid` or in process.

    The exchanges include ``Hello``, ``Match``, and the ``Finish`` that is still to come.
    """
    clock, observer, head = Clock(), _Observer(), workload.head()
    job = Job.parse(dict(job) | {"hooks": [lambda: observer], "defense": "none"}, "the benchmark")
    grid = grid or local_grid([party_node(job, name, resident=True) for name in job.names])
    strategy = strategy_of(job)

    def judge(epoch: int, weights: ArrayRecord) -> None:
        score = 0.0
        if epoch:
            assert observer.context.targets is not None
            head.load_state_dict(weights.to_torch_state_dict())
            score = accuracy(head, list(observer.blocks.values()), observer.context.targets)
        if clock.read(score, strategy.exchanges + 1).accuracy >= workload.goal:
            raise _GoalReachedError

    with contextlib.suppress(_GoalReachedError):
        strategy.start(grid, num_rounds=job.rounds, evaluate_fn=judge)
    return clock.readings
