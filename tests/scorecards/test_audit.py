import pytest

from flwr_vfl.audit.scorecard import audit_scorecard
from flwr_vfl.audit.trials import ATTACKS, Trial, held_out
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.prediction.model import ServerModel

pytestmark = pytest.mark.slow


def test_no_attack_of_the_audit_beats_the_exact_worst_case(scorecard):
    folder = scorecard[0] / "server/models/default"
    model, data = ServerModel.load(folder), Embedded.load_sample(folder, "cpu")
    section = audit_scorecard(model, data)
    bounds = section.findings["trades"][0]["bounds"]
    (now,) = (line for line in bounds if line["is_current"])
    assert now["max_influence"] == 0.5
    assert bounds[0]["worst"] < bounds[-1]["worst"] <= bounds[-1]["clean"] < now["clean"]
    trial = Trial(model, data, held_out(data))
    for attack in ATTACKS:
        result = trial.run(attack, ["b"])
        assert result["outside_interval"] == 0
        assert trial.score(result) >= now["parties"]["b"] - 1e-3  # Rounding breaks ties.
    assert f"to {now['worst']:.3f} at worst" in section.verdicts[0].text
