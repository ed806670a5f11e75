import pytest

from flwr_vfl.simulation.runtimes.ray_cluster import RayOptions
from flwr_vfl.simulation.runtimes.resources import actor_cpus


def node(cpus, gpus, free_cpus=None, free_gpus=None):
    free = {"CPU": cpus if free_cpus is None else free_cpus}
    return {"CPU": cpus, "GPU": gpus}, free | {"GPU": gpus if free_gpus is None else free_gpus}


@pytest.mark.parametrize(
    ("nodes", "party_gpus", "expected"),
    [
        pytest.param([node(16, 1)], 0.25, 1, id="all four fit"),
        pytest.param([node(16, 1)], 0.1, 1, id="tenths add up to one"),
        pytest.param([node(16, 1, free_gpus=0.75)], 0.25, 5, id="three beside the server"),
        pytest.param([node(16, 2)], 0.4, 4, id="a fifth would span two GPUs"),
        pytest.param([node(8, 0), node(8, 1)], 0.5, 1, id="a node without a GPU gets none"),
        pytest.param([node(8, 0, free_cpus=6)], 0, 3, id="beside another job"),
        pytest.param([node(8, 0), node(8, 0, free_cpus=0)], 0, None, id="one node is full"),
        pytest.param([node(8, 1, free_gpus=0.25)], 0.5, None, id="the server leaves too little"),
        pytest.param([node(8, 0)], 0.25, None, id="no GPU"),
    ],
)
def test_flower_starts_no_more_actors_than_ray_can_place(nodes, party_gpus, expected):
    assert actor_cpus(nodes, RayOptions(party_gpus=party_gpus)) == expected
