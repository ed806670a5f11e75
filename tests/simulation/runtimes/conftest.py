import subprocess
import sys

import pytest

# `ray start --head` reports its start to Ray's makers even with statistics off. This does not.
_TWO_NODES = """
import os, sys
import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

size = dict(num_cpus=1, num_gpus=1, object_store_memory=100 * 2**20)
address = ray.init("local", include_dashboard=False, log_to_driver=False, **size)["address"]
os.chdir(sys.argv[1])
ports = dict(node_manager_port=0, dashboard_agent_listen_port=0)
ports |= dict(min_worker_port=0, max_worker_port=0)
second = Node(RayParams(gcs_address=address, include_log_monitor=False, **size, **ports))
while len(ray.nodes()) < 2:
    pass
print(address, flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def cluster(quiet_environment, tmp_path_factory):
    """The address of two Ray nodes on loopback, each with one CPU and one logical GPU.

    Each node works in a folder of its own.
    """
    first, second = tmp_path_factory.mktemp("first"), tmp_path_factory.mktemp("second")
    environment = {k: v for k, v in quiet_environment.items() if k != "CUDA_VISIBLE_DEVICES"}
    with subprocess.Popen(
        [sys.executable, "-c", _TWO_NODES, second],
        cwd=first,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        address = process.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        # Leaving the block closes the process's input, on which it stops both nodes.
        yield address
