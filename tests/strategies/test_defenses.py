"""Each built-in hook alone, on plain tensors."""

import pytest
import torch

from flwr_vfl import HookContext
from flwr_vfl.defenses.baselines import LaplaceNoise, Sparsification, Vflip
from flwr_vfl.defenses.consensus import Consensus
from flwr_vfl.defenses.published import DescentPurification
from flwr_vfl.defenses.purification import SearchPurification
from flwr_vfl.defenses.quarantine import Quarantine
from flwr_vfl.hooks.server import join
from flwr_vfl.models.task import Task

CLASSES = Task("multiclass", 4)


def views(rows, parties="abcd", seed=0):
    """Return blocks that are all noisy views of one hidden point per row, and its class."""
    fixed, draws = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed + 1)
    labels = torch.arange(rows) % 4
    hidden = 3 * torch.eye(4)[labels] + 0.3 * torch.randn(rows, 4, generator=draws)
    blocks = {
        party: hidden @ torch.randn(4, 6, generator=fixed)
        + 0.1 * torch.randn(rows, 6, generator=draws)
        for party in parties
    }
    return blocks, labels


def context(phase, blocks, task=CLASSES, **more):
    mask = more.pop("mask", torch.ones(len(join(blocks)), len(blocks), dtype=torch.bool))
    generator = torch.Generator().manual_seed(0)
    return HookContext(
        phase, list(blocks), mask, task=task, generator=generator, received=blocks, **more
    )


def fit(hook, blocks, targets, **more):
    held_out = torch.arange(len(targets)) >= 0.7 * len(targets)
    fitting = context("fit", blocks, targets=targets, is_validation=held_out, **more)
    hook.fit(blocks, fitting)
    hook.before_head(blocks, fitting)
    return fitting


def lying(blocks, liars, scale=1):
    """Let the liars send the blocks of the next row, which has another class."""
    return blocks | {party: scale * blocks[party].roll(1, 0) for party in liars}


@pytest.fixture(scope="module")
def search():
    hook = SearchPurification()
    fit(hook, *views(1200))
    return hook


@pytest.fixture(scope="module")
def consensus():
    hook, (blocks, labels) = Consensus(), views(600)
    fit(hook, blocks, labels)
    hook.after_head(torch.eye(4)[labels], context("calibrate", blocks, targets=labels))
    return hook


def test_quarantine_gives_each_party_a_team_of_its_own():
    assert Quarantine().teams(["a", "b"]) == [["a"], ["b"]]


def test_laplace_noise_has_the_variance_and_the_tails_it_claims():
    zeros = {"a": torch.zeros(20_000, 2), "b": torch.zeros(20_000, 3)}
    noise = join(LaplaceNoise(variance=0.5).on_gradients(zeros, context("train", zeros)))
    assert noise.var() == pytest.approx(0.5, rel=0.03)
    assert noise.abs().mean() == pytest.approx(0.5, rel=0.03)


def test_sparsification_keeps_each_partys_largest_gradients():
    gradients = {"a": torch.tensor([[1.0, -4], [2, 3]]), "b": torch.tensor([[0.1, 0.4], [-0.3, 0]])}
    kept = Sparsification(0.5).on_gradients(gradients, context("train", gradients))
    assert kept["a"].tolist() == [[0, -4], [0, 3]]
    assert (kept["b"] != 0).tolist() == [[False, True], [True, False]]


@pytest.mark.parametrize("scale", [1, 10])
def test_the_search_names_the_liar_and_restores_its_block(search, scale):
    blocks, _ = views(400, seed=1)
    honest, attacked = context("predict", blocks), context("predict", blocks)
    truth = search.before_head(blocks, honest)
    purified = search.before_head(lying(blocks, "b", scale), attacked)
    assert honest.suspects.any(1).float().mean() < 0.1
    assert (attacked.suspects == torch.tensor([False, True, False, False])).all(
        1
    ).float().mean() > 0.95
    assert (purified["b"] - truth["b"]).abs().median() < 0.2


def test_the_search_fills_in_a_missing_block_and_blames_nobody_for_it(search):
    blocks, _ = views(400, seed=1)
    truth = search.before_head(blocks, context("predict", blocks))
    absent = context("predict", blocks, mask=torch.tensor([False, True, True, True]).repeat(400, 1))
    filled = search.before_head(blocks | {"a": 0 * blocks["a"]}, absent)
    assert (filled["a"] - truth["a"]).abs().median() < 0.2
    assert not absent.suspects[:, 0].any()


# Of two that are left, nothing can say which one lies, so only a crude lie is caught.
@pytest.mark.parametrize(("absent", "lie"), [("a", 3), ("ad", 30)])
def test_absences_raise_no_false_alarms_and_hide_no_liar(search, absent, lie):
    blocks, _ = views(400, seed=1)
    mask = torch.tensor([party not in absent for party in blocks]).repeat(400, 1)
    blocks |= {party: 0 * blocks[party] for party in absent}
    honest, attacked = (context("predict", blocks, mask=mask) for _ in range(2))
    search.before_head(blocks, honest)
    search.before_head(blocks | {"b": blocks["b"] + lie * torch.eye(6)[0]}, attacked)
    assert honest.suspects.any(1).float().mean() < 0.1
    assert attacked.suspects[:, 1].float().mean() > 0.9
    assert attacked.suspects[:, 2].float().mean() < 0.05


def test_rows_that_a_party_holds_alone_do_not_loosen_its_alarm():
    def threshold(lacking):
        hook, (blocks, labels) = SearchPurification(), views(1200, "ab")
        mask = torch.stack([torch.ones(1200).bool(), torch.arange(1200) % 10 >= lacking], 1)
        fit(hook, blocks | {"b": blocks["b"] * mask[:, 1:]}, labels, mask=mask)
        return hook.purifier.alarms.thresholds[0, 0]

    assert threshold(lacking=1) < 1.5 * threshold(lacking=0)


def test_a_few_honest_rows_far_out_give_a_crude_lie_no_cover():
    hook, (blocks, labels) = SearchPurification(), views(1200)
    blocks["b"][::49] += 2000
    mask = fit(hook, blocks, labels).received_mask
    evidence = hook.evidence(lying(blocks, "b", 10), mask)
    assert (evidence[:, 1] > 1).float().mean() > 0.95


def test_a_party_whose_partners_are_absent_is_dropped_only_for_its_size(search):
    blocks, _ = views(400, seed=1)
    mask = torch.tensor([True, False, False, False]).repeat(400, 1)
    named = []
    for scale in (1, 10):
        alone = context("predict", blocks, mask=mask)
        search.before_head({p: scale * (p == "a") * block for p, block in blocks.items()}, alone)
        named.append(alone.suspects.any(1).float().mean())
    assert named == [0, 1]


def test_poisoned_training_rows_are_reported_and_do_not_teach_the_purifier():
    hook, (blocks, labels) = SearchPurification(), views(1200)
    blocks["c"][:24] = 6.0
    found = fit(hook, blocks, labels).suspects
    assert found[:24, 2].all()
    assert found[24:].any(1).float().mean() < 0.1


def test_a_trusted_party_is_never_dropped():
    hook, (blocks, labels) = SearchPurification(), views(600)
    fit(hook, blocks, labels, trusted=["a"])
    attacked = context("predict", blocks)
    hook.before_head(lying(blocks, "a", 10), attacked)
    assert not attacked.suspects[:, 0].any()


@pytest.mark.parametrize("parties", ["abcde", "abcdefghijkl"])
@pytest.mark.slow
def test_two_liars_are_found_among_few_parties_and_greedily_among_many(parties):
    hook, (blocks, labels) = SearchPurification(liars=2), views(2000, parties)
    fit(hook, blocks, labels)
    attacked = context("predict", blocks)
    hook.before_head(lying(blocks, "bd", 10), attacked)
    assert attacked.suspects[:, [1, 3]].all(1).float().mean() > 0.9


def test_consensus_overrules_a_head_that_one_party_has_fooled(consensus):
    blocks, labels = views(400, seed=1)
    attacked = context("predict", lying(blocks, "d"))
    scores = consensus.after_head(20 * torch.eye(4)[labels.roll(1)], attacked)
    assert (scores.argmax(1) == labels).float().mean() > 0.98
    assert attacked.suspects[:, 3].float().mean() > 0.25
    assert not attacked.suspects[:, :3].any()


def test_consensus_certifies_agreeing_rows_and_leaves_their_scores_alone(consensus):
    blocks, labels = views(400, seed=1)
    honest, scores = context("predict", blocks, certify=True), torch.eye(4)[labels]
    assert torch.equal(consensus.after_head(scores, honest), scores)
    assert honest.certified.float().mean() > 0.95


def test_consensus_does_not_overrule_the_only_party_with_a_signal_and_says_so():
    hook, (blocks, labels) = Consensus(), views(800, "abc")
    labels, task = (labels == 0).long(), Task("binary", 2)
    noise = torch.Generator().manual_seed(0)
    blocks |= {party: torch.randn(800, 6, generator=noise) for party in "bc"}
    fit(hook, blocks, labels, task=task)
    calibration, right = context("calibrate", blocks, task, targets=labels), torch.eye(2)[labels]
    assert torch.equal(hook.after_head(right, calibration), right)
    assert calibration.findings["not_overruled"] == ["a"]
    assert "cannot stand in for a" in calibration.notes[0]


def test_consensus_does_not_overrule_a_class_too_rare_to_measure_the_cost():
    hook, (blocks, _), task = Consensus(), views(400, "abc"), Task("binary", 2)
    labels = (torch.arange(400) % 100 == 0).long()
    fit(hook, blocks, labels, task=task)
    calibration = context("calibrate", blocks, task, targets=labels)
    hook.after_head(torch.eye(2)[0 * labels], calibration)
    assert calibration.findings["not_overruled"] == ["a", "b", "c"]


def test_two_parties_get_no_certificate_and_a_note():
    hook, (blocks, labels) = Consensus(), views(100, "ab")
    fit(hook, blocks, labels)
    calibration = context("calibrate", blocks, targets=labels, certify=True)
    hook.after_head(torch.eye(4)[labels], calibration)
    assert not calibration.certified.any()
    assert "honest majority" in calibration.notes[0]


def test_consensus_keeps_a_value_near_what_the_honest_parties_say():
    hook, (blocks, labels), task = Consensus(), views(600), Task("regression", 1)
    values = labels[:, None] - 1.5
    fit(hook, blocks, values, task=task)
    hook.after_head(values, calibration := context("calibrate", blocks, task, targets=values))
    assert "standard deviations of the target wide" in calibration.notes[0]
    steered = hook.after_head(values + 100, context("predict", lying(blocks, "a", 10), task))
    assert (steered - values).abs().median() < 0.5


def test_vflip_votes_out_a_block_that_the_others_cannot_predict():
    hook, (blocks, labels) = Vflip(), views(600)
    fit(hook, blocks, labels)
    attacked = context("predict", blocks)
    hook.before_head(lying(blocks, "b"), attacked)
    assert attacked.suspects.float().mean(0).tolist() == pytest.approx([0, 1, 0, 0], abs=0.1)


def test_converged_descent_restores_more_of_a_block_than_the_papers_two_steps():
    blocks, labels = views(300)
    errors = {}
    for paper in (True, False):
        hook, few = DescentPurification(paper=paper), {p: b[:40] for p, b in blocks.items()}
        fit(hook, blocks, labels)
        truth, purified = (
            join(hook.before_head(sent, context("predict", few)))
            for sent in (few, lying(few, "b", 3))
        )
        errors[paper] = (purified - truth).norm(dim=1).median()
    assert errors[False] < errors[True] / 2


@pytest.mark.parametrize("name", ["search", "consensus"])
def test_a_restored_hook_gives_the_same_answers(request, name):
    hook, (blocks, labels) = request.getfixturevalue(name), views(50, seed=2)
    restored, sent = type(hook)(), lying(blocks, "a")
    restored.load_state_dict(hook.state_dict())
    for answer in (
        lambda h: join(h.before_head(sent, context("predict", sent))),
        lambda h: h.after_head(torch.eye(4)[labels.roll(1)], context("predict", sent)),
    ):
        assert torch.equal(answer(restored), answer(hook))


def test_a_party_that_withholds_the_validation_rows_keeps_its_alarm():
    hook, (blocks, labels) = SearchPurification(), views(600)
    mask = torch.ones(600, 4, dtype=torch.bool)
    mask[420:, 1] = False
    fit(hook, blocks, labels, mask=mask)
    assert hook.purifier.alarms.thresholds.isfinite().all()


def test_the_panels_do_not_depend_on_what_earlier_hooks_drew():
    blocks, labels = views(60, "abc")
    scores = []
    for draws in (1, 50):
        fitting = context("fit", blocks, targets=labels, is_validation=torch.arange(60) >= 50)
        torch.rand(draws, generator=fitting.generator)
        (hook := Consensus()).fit(blocks, fitting)
        scores.append(hook.panel_scores(blocks, fitting.mask))
    assert torch.equal(*scores)
