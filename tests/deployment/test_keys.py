"""Nothing that the label holder chooses makes a party use one key or one noise twice."""

import pytest
import torch

from flwr_vfl import PartyContext
from tests.deployment.caller import IDS, Caller


def offered(reply):
    return {bytes(point) for point in reply.offered.tolist()}


@pytest.fixture
def caller(tmp_path):
    caller = Caller(tmp_path)
    (tmp_path / "copy.csv").write_bytes(caller.data.read_bytes())
    caller.configure(data={"train": "bank.csv", "copy": "copy.csv"})
    return caller


def test_one_token_links_no_two_data_sets_queries_or_versions_of_a_file(caller):
    replies = [
        caller.match(),
        caller.match(dataset="copy"),
        caller.match(IDS[1:]),
    ]
    caller.data.write_text(caller.data.read_text() + "\n")
    replies.append(caller.match())
    assert len(set().union(*map(offered, replies))) == 30 * len(replies)


def test_a_repeated_query_gets_the_same_handles(caller):
    assert offered(caller.match()) == offered(caller.match())


def test_a_hooks_noise_repeats_only_for_the_same_rows_and_weights():
    first, second = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)

    def noise(id_="7", value=0.0, bottom=first):
        context = PartyContext("predict", [id_], torch.tensor([[value]]), bottom=bottom, key=b"k")
        return float(torch.rand((), generator=context.generator))

    assert noise() == noise()
    assert len({noise(), noise(id_="8"), noise(value=1.0), noise(bottom=second)}) == 4
