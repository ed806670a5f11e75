import numpy as np
import pytest

from flwr_vfl.heads.head import mlp_head
from flwr_vfl.models.bottoms import DEFAULT_WIDTH, mlp
from simulations.speed.__main__ import main
from simulations.speed.pooled import networks


@pytest.fixture
def folder(digits, tmp_path):
    digits["labels"].rename(columns={"digit": "label"}).to_csv(tmp_path / "labels.csv", index=False)
    for name, (ids, images) in digits["parties"].items():
        np.savez(tmp_path / f"{name}.npz", id=ids[::-1], x=images[::-1])
    return tmp_path


def test_the_pooled_baseline_has_the_default_networks_of_mnist_quadrants():
    bottoms, head = networks([196] * 4, 10)

    assert list(map(repr, bottoms[0])) == list(map(repr, mlp((1, 14, 14), DEFAULT_WIDTH)[1:]))
    assert list(map(repr, head)) == list(map(repr, mlp_head(4 * DEFAULT_WIDTH, 10)))


@pytest.mark.slow
def test_both_sides_learn_and_a_goal_that_is_missed_gives_no_ratio(folder, capsys):
    main([str(folder), "--goal", "1.1", "--seeds", "0"])
    cells = [float(cell) for cell in capsys.readouterr().out.splitlines()[-1].split("|")[1:-1]]

    assert min(cells[1:3]) > 0.8
    assert np.isnan([cells[5], cells[8]]).all()
