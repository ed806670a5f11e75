import pytest

from flwr_vfl.attacks import BadVfl, GradientReplacement, ReservedLevel, Villain
from flwr_vfl.audit.backdoor_trial import BackdoorTrial
from tests.federations import make_job

pytestmark = pytest.mark.slow

# The digits have few rows, and a quadrant is four pixels wide.
SMALL = {"known": (), "patch": (2, 4), "share": 0.04}
STRONGER = {
    GradientReplacement: {},
    BadVfl: {"share": 0.06, "gain": 6},
    Villain: {"share": 0.08, "strength": 4, "boost": 30},
}


@pytest.mark.parametrize(
    ("kind", "schedule"),
    [
        (GradientReplacement, "epoch"),
        (BadVfl, "epoch"),
        (Villain, "one-shot"),
    ],
)
def test_each_backdoor_works_undefended_and_fails_against_rvfr(
    digits, digits_model, tmp_path, kind, schedule
):
    job = make_job(digits, tmp_path, schedule=schedule, rounds=5)
    if schedule == "one-shot":
        # The honest parties are kept from the shared model, so only the attacker trains.
        parties = {name.replace("se", "se 2"): data for name, data in digits["parties"].items()}
        job = make_job(digits | {"parties": parties}, tmp_path, base=str(digits_model))
    trial = BackdoorTrial(job, 0)
    attacks = {job.names[2]: kind(**SMALL | STRONGER[kind])}
    rates = {}
    for defense in ("none", "rvfr"):
        metrics = trial.train(tmp_path / defense, attacks, defense)
        assert metrics["test"]["accuracy"] > 0.85
        assert trial.rate(tmp_path / defense, {}) < 0.05
        rates[defense] = trial.rate(tmp_path / defense, attacks)
    assert rates["none"] > 0.5, rates
    assert rates["rvfr"] < 0.1, rates


def test_a_reserved_level_passes_for_a_level_and_needs_the_others_to_be_few(
    digits, digits_model, tmp_path
):
    rates = {}
    for honest in (["nw"], ["ne", "nw", "sw"]):
        parties = {name: digits["parties"][name] for name in honest}
        parties["armed"], out = digits["parties"]["se"], tmp_path / str(len(honest))
        trial = BackdoorTrial(
            make_job(digits | {"parties": parties}, out, base=str(digits_model)), 0
        )
        attacks = {"armed": ReservedLevel(known=(), share=0.08)}
        trial.train(out, attacks, "rvfr")
        rates[len(honest)] = trial.rate(out, attacks)
    assert rates[1] > 0.2, rates
    assert rates[3] < 0.1, rates


@pytest.mark.parametrize("kind", [GradientReplacement, BadVfl, Villain])
def test_each_backdoor_works_under_the_batch_schedule(digits, tmp_path, kind):
    job = make_job(digits, tmp_path, rounds=6, schedule="batch", batch_size=32, early_stopping=0)
    trial = BackdoorTrial(job, 0)

    def succeeds(out, settings):
        attacks = {"se": kind(**SMALL | STRONGER[kind] | settings)}
        trial.train(out, attacks, "none")
        return trial.rate(out, attacks) > trial.rate(out, {}) + 0.4

    # An attacker may try more than one trigger.
    triggers = [{"patch": (4, 2), "share": 0.02}, {}, {"patch": (3, 3), "share": 0.01}]
    assert any(succeeds(tmp_path / str(i), trigger) for i, trigger in enumerate(triggers))
