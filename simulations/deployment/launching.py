"""Deploy a seeded job, so that real processes can be compared with each other and a simulation."""

import shutil
from collections.abc import Container, Iterator
from contextlib import contextmanager

import tomli_w

from flwr_vfl import Job
from flwr_vfl.deployment.label_holder import DEFAULT_FILE
from flwr_vfl.deployment.scaffold import write_deployment
from flwr_vfl.settings import read_toml
from flwr_vfl.simulation.job import secret_of
from flwr_vfl.store import storage
from flwr_vfl.store.layout import SideStore
from simulations.deployment.cluster import Cluster, free_address

_SEEDED_NOISE = """
from flwr_vfl.schedules.plan import ScheduleSettings

ScheduleSettings.is_simulated = True
"""


@contextmanager
def deployed(job: Job, served: Container[str] = ()) -> Iterator[Cluster]:
    """Yield the running deployment of `job`, which can also predict its own labelled rows.

    Parameters
    ----------
    served : container of str
        The parties that run ``flwr-vfl serve``. The others run the bundle's code.
    """
    write_deployment(job, free_address())
    renew_stores(job)
    with Cluster(job.out) as cluster:
        file = cluster.holder / DEFAULT_FILE
        keys = read_toml(file)
        file.write_text(tomli_w.dumps(keys | {"rows": keys["labels"]}))
        cluster.start_link()
        for name in job.names:
            cluster.register(name)
            cluster.start_node(name, serve=name in served)
        for name in job.names:
            cluster.wait_until_joined(name)
        yield cluster


def renew_stores(job: Job) -> None:
    """Leave each side's store with nothing but the secret that the job's seed gives it."""
    sides = {f"parties/{name}": secret_of(job, "party", name) for name in job.names}
    for side, secret in (sides | {"label-holder": secret_of(job, "server")}).items():
        assert secret is not None
        shutil.rmtree(job.out / side / "store", ignore_errors=True)
        storage.keep_secret(SideStore(job.out / side / "store").secret, secret)


def repeat_noise(job: Job) -> None:
    """Have every training draw the noise that a simulation would, which no real one may do."""
    with (job.out / "app" / "server_app.py").open("a") as file:
        file.write(_SEEDED_NOISE)


def run_or_exit(cluster: Cluster, **config: str) -> str:
    """Return the output of a run that has to succeed."""
    status, output = cluster.run(**config)
    if status:
        raise SystemExit(output)
    return output
