"""Each built-in hook alone, on plain tensors."""

import pytest
import torch

from flwr_vfl import Hook, VflError
from flwr_vfl.defenses import (
    AutoencoderRecovery,
    Consensus,
    LaplaceNoise,
    Purification,
    Quarantine,
    Sparsification,
    Vflip,
)
from flwr_vfl.testing import fit_hooks, make_context, planted_embeddings, run_hooks


def join(blocks):
    return torch.cat(list(blocks.values()), 1)


def purifier(liars=1):
    return [AutoencoderRecovery(), Purification(liars)]


def only(rows, absent):
    return torch.tensor([party not in absent for party in "abcd"]).repeat(rows, 1)


def lying(blocks, liars, scale=1):
    """Let the liars send the blocks of the next row, which has another class."""
    return blocks | {party: scale * blocks[party].roll(1, 0) for party in liars}


@pytest.fixture(scope="module")
def search():
    fit_hooks(hooks := purifier(), *planted_embeddings(1200))
    return hooks


@pytest.fixture(scope="module")
def consensus():
    fit_hooks(hooks := [Quarantine(), Consensus()], *planted_embeddings(900))
    return hooks


def test_quarantine_gives_each_party_a_team_of_its_own():
    assert Quarantine().teams(["a", "b"]) == [["a"], ["b"]]


def test_laplace_noise_has_the_variance_and_the_tails_it_claims():
    zeros = {"a": torch.zeros(20_000, 2), "b": torch.zeros(20_000, 3)}
    noise = join(LaplaceNoise(variance=0.5).on_gradients(zeros, make_context(zeros, "train")))
    assert noise.var() == pytest.approx(0.5, rel=0.03)
    assert noise.abs().mean() == pytest.approx(0.5, rel=0.03)


def test_sparsification_keeps_each_partys_largest_gradients():
    gradients = {"a": torch.tensor([[1.0, -4], [2, 3]]), "b": torch.tensor([[0.1, 0.4], [-0.3, 0]])}
    kept = Sparsification(0.5).on_gradients(gradients, make_context(gradients, "train"))
    assert kept["a"].tolist() == [[0, -4], [0, 3]]
    assert (kept["b"] != 0).tolist() == [[False, True], [True, False]]


@pytest.mark.parametrize("method", ["masked", pytest.param("robust", marks=pytest.mark.slow)])
def test_recovery_alone_fills_in_absent_blocks_and_leaves_the_rest(method):
    fit_hooks(hooks := [AutoencoderRecovery(method)], *planted_embeddings(600))
    blocks, _ = planted_embeddings(200, seed=1)
    filled, _, context = run_hooks(hooks, blocks, mask=only(200, "a"))
    assert (filled["a"] - blocks["a"]).square().mean() < 0.15 * blocks["a"].var(0).mean()
    assert torch.equal(filled["b"], blocks["b"])
    assert not context.suspects.any()


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ([Purification(), AutoencoderRecovery()], "Purification needs AutoencoderRecovery before"),
        ([AutoencoderRecovery(), Purification(method="descent")], "method='robust'"),
        ([Consensus()], "Consensus needs Quarantine"),
    ],
)
def test_a_stage_that_lacks_an_earlier_one_says_so(hooks, message):
    with pytest.raises(VflError, match=message):
        fit_hooks(hooks, *planted_embeddings(60))


def test_a_stage_that_is_used_wrongly_says_how():
    blocks, targets = planted_embeddings(20)
    with pytest.raises(VflError, match="needs AutoencoderRecovery"):
        Purification().fit(blocks, make_context(blocks, "fit", targets))
    with pytest.raises(VflError, match="not fitted"):
        run_hooks([AutoencoderRecovery()], blocks)
    with pytest.raises(VflError, match="Did you mean 'always'"):
        Consensus(overrule="allways")


@pytest.mark.parametrize("scale", [1, 10])
def test_the_search_names_the_liar_and_restores_its_block(search, scale):
    blocks, _ = planted_embeddings(400, seed=1)
    truth, _, honest = run_hooks(search, blocks)
    purified, _, attacked = run_hooks(search, lying(blocks, "b", scale))
    assert honest.suspects.any(1).float().mean() < 0.1
    assert (attacked.suspects == ~only(400, "b")).all(1).float().mean() > 0.95
    assert (purified["b"] - truth["b"]).abs().median() < 0.2


def test_the_search_fills_in_a_missing_block_and_blames_nobody_for_it(search):
    blocks, _ = planted_embeddings(400, seed=1)
    filled, _, absent = run_hooks(search, blocks, mask=only(400, "a"))
    assert (filled["a"] - run_hooks(search, blocks)[0]["a"]).abs().median() < 0.2
    assert not absent.suspects[:, 0].any()


# Of two that are left, nothing can say which one lies, so only a crude lie is caught.
@pytest.mark.parametrize(("absent", "lie"), [("a", 3), ("ad", 30)])
def test_absences_raise_no_false_alarms_and_hide_no_liar(search, absent, lie):
    blocks, _ = planted_embeddings(400, seed=1)
    honest, attacked = (
        run_hooks(
            search, blocks | {"b": blocks["b"] + size * torch.eye(6)[0]}, mask=only(400, absent)
        )[2]
        for size in (0, lie)
    )
    assert honest.suspects.any(1).float().mean() < 0.1
    assert attacked.suspects[:, 1].float().mean() > 0.9
    assert attacked.suspects[:, 2].float().mean() < 0.05


@pytest.mark.slow
def test_rows_that_a_party_holds_alone_do_not_loosen_its_alarm():
    def threshold(lacking):
        mask = torch.stack([torch.ones(1200).bool(), torch.arange(1200) % 10 >= lacking], 1)
        fit_hooks([hook := AutoencoderRecovery()], *planted_embeddings(1200, "ab"), mask=mask)
        return hook.state_dict()["own.alarms.thresholds"][0, 0]

    assert threshold(lacking=1) < 1.5 * threshold(lacking=0)


@pytest.mark.slow
def test_a_few_honest_rows_far_out_give_a_crude_lie_no_cover():
    hooks, (blocks, labels) = purifier(), planted_embeddings(1200)
    blocks["b"][::49] += 2000
    fit_hooks(hooks, blocks, labels)
    sent = lying(blocks, "b", 10)
    assert (hooks[1].evidence(sent, run_hooks(hooks, sent)[2])[:, 1] > 1).float().mean() > 0.95


def test_a_party_whose_partners_are_absent_is_dropped_only_for_its_size(search):
    blocks, _ = planted_embeddings(400, seed=1)
    contexts = (run_hooks(search, lying(blocks, "a", s), mask=only(400, "bcd"))[2] for s in (1, 10))
    assert [context.suspects.any(1).float().mean() for context in contexts] == [0, 1]


@pytest.mark.slow
def test_poisoned_training_rows_are_reported_and_do_not_teach_the_purifier():
    blocks, labels = planted_embeddings(1200)
    blocks["c"][:24] = 6.0
    found = fit_hooks(purifier(), blocks, labels).suspects
    assert found[:24, 2].all()
    assert found[24:].any(1).float().mean() < 0.1


@pytest.mark.slow
def test_a_trusted_party_is_never_dropped():
    hooks, (blocks, labels) = purifier(), planted_embeddings(600)
    fit_hooks(hooks, blocks, labels, trusted=["a"])
    assert not run_hooks(hooks, lying(blocks, "a", 10))[2].suspects[:, 0].any()


@pytest.mark.parametrize("parties", ["abcde", "abcdefghijkl"])
@pytest.mark.slow
def test_two_liars_are_found_among_few_parties_and_greedily_among_many(parties):
    hooks, (blocks, labels) = purifier(liars=2), planted_embeddings(2000, parties)
    fit_hooks(hooks, blocks, labels)
    attacked = run_hooks(hooks, lying(blocks, "bd", 10))[2]
    assert attacked.suspects[:, [1, 3]].all(1).float().mean() > 0.9


@pytest.mark.slow
def test_consensus_overrules_a_head_that_one_party_has_fooled(consensus):
    blocks, labels = planted_embeddings(400, seed=1)
    _, scores, attacked = run_hooks(
        consensus, lying(blocks, "d"), 20 * torch.eye(4)[labels.roll(1)]
    )
    assert (scores.argmax(1) == labels).float().mean() > 0.98
    assert attacked.suspects[:, 3].float().mean() > 0.25
    assert not attacked.suspects[:, :3].any()


def test_consensus_certifies_agreeing_rows_and_leaves_their_scores_alone(consensus):
    blocks, labels = planted_embeddings(400, seed=1)
    _, scores, honest = run_hooks(consensus, blocks, torch.eye(4)[labels], certify=True)
    assert torch.equal(scores, torch.eye(4)[labels])
    assert honest.certified.float().mean() > 0.95


class Distrust(Hook):
    """Masks what 'a' and 'b' send for every third row."""

    def on_embeddings(self, embeddings, context):
        rows = len(context.mask)
        context.mask = context.mask & (only(rows, "ab") | (torch.arange(rows) % 3 > 0)[:, None])
        return embeddings


@pytest.mark.slow
def test_a_mask_that_an_earlier_hook_sets_counts_as_absence_in_every_stage(quick):
    (blocks, labels), results = planted_embeddings(300), []
    absent = only(300, "ab") | (torch.arange(300) % 3 > 0)[:, None]
    for first, fields in (([Distrust()], {}), ([], {"mask": absent})):
        hooks = [*first, Quarantine(), *purifier(), Consensus(overrule="always")]
        fit_hooks(hooks, blocks, labels, **fields)
        sent, scores = lying(blocks, "a"), torch.eye(4)[labels.roll(1)]
        features, scores, context = run_hooks(hooks, sent, scores, certify=True, **fields)
        results.append((join(features), scores, context.certified, context.suspects))
    assert all(map(torch.equal, *results))


@pytest.mark.slow
def test_consensus_does_not_overrule_the_only_party_with_a_signal_and_says_so():
    hooks, (blocks, labels) = [Quarantine(), Consensus()], planted_embeddings(1600, "abc")
    labels, noise = (labels == 0).long(), torch.Generator().manual_seed(0)
    blocks |= {party: torch.randn(1600, 6, generator=noise) for party in "bc"}
    context, right = fit_hooks(hooks, blocks, labels), torch.eye(2)[labels]
    assert torch.equal(run_hooks(hooks, blocks, right)[1], right)
    assert context.findings["not_overruled"] == ["a"]
    assert "never overrule a" in context.notes[0]


def test_consensus_does_not_overrule_a_class_too_rare_to_measure_the_cost():
    blocks, labels = planted_embeddings(400, "abc")[0], (torch.arange(400) % 100 == 0).long()
    context = fit_hooks([Quarantine(), Consensus()], blocks, labels)
    assert context.findings["not_overruled"] == ["a", "b", "c"]


def test_two_parties_get_no_certificate_and_a_note():
    hooks, (blocks, labels) = [Quarantine(), Consensus()], planted_embeddings(100, "ab")
    assert "honest majority" in fit_hooks(hooks, blocks, labels).notes[0]
    assert not run_hooks(hooks, blocks, torch.eye(4)[labels], certify=True)[2].certified.any()


@pytest.mark.slow
def test_consensus_keeps_a_value_near_what_the_honest_parties_say():
    hooks, (blocks, labels) = [Quarantine(), Consensus()], planted_embeddings(1500)
    values = labels[:, None] - 1.5
    assert "standard deviations of the target wide" in fit_hooks(hooks, blocks, values).notes[0]
    steered = run_hooks(hooks, lying(blocks, "a", 10), values + 100)[1]
    assert (steered - values).abs().median() < 0.5


@pytest.mark.slow
def test_vflip_votes_out_a_block_that_the_others_cannot_predict():
    hooks, (blocks, labels) = [Vflip()], planted_embeddings(600)
    fit_hooks(hooks, blocks, labels)
    named = run_hooks(hooks, lying(blocks, "b"))[2].suspects
    assert named.float().mean(0).tolist() == pytest.approx([0, 1, 0, 0], abs=0.1)


@pytest.mark.slow
def test_converged_descent_restores_more_of_a_block_than_the_papers_two_steps():
    (blocks, labels), errors = planted_embeddings(300), {}
    few = {party: block[:40] for party, block in blocks.items()}
    for method, steps in (("paper", 2), ("robust", None)):
        hooks = [AutoencoderRecovery(method), Purification(method="descent", steps=steps)]
        fit_hooks(hooks, blocks, labels)
        truth, purified = (join(run_hooks(hooks, sent)[0]) for sent in (few, lying(few, "b", 3)))
        errors[method] = (purified - truth).norm(dim=1).median()
    assert errors["robust"] < errors["paper"] / 2


@pytest.mark.slow
def test_a_party_that_withholds_the_validation_rows_keeps_its_alarm():
    mask = torch.ones(600, 4, dtype=torch.bool)
    mask[420:, 1] = False
    fit_hooks([hook := AutoencoderRecovery()], *planted_embeddings(600), mask=mask)
    assert hook.state_dict()["own.alarms.thresholds"].isfinite().all()


def test_the_panels_do_not_depend_on_what_earlier_hooks_drew():
    blocks, labels = planted_embeddings(60, "abc")
    scores = []
    for draws in (1, 50):
        fitting = make_context(blocks, "fit", labels)
        torch.rand(draws, generator=fitting.generator)
        (hook := Consensus()).fit(blocks, fitting)
        scores.append(hook.panel_scores(blocks, fitting.mask))
    assert torch.equal(*scores)
