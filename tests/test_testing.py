import pytest
import torch

from flwr_vfl import Hook, defenses
from flwr_vfl.defenses import Purification
from flwr_vfl.testing import check_hook


@pytest.mark.parametrize("name", defenses.__all__)
def test_every_defence_keeps_the_rules(name, quick):
    check_hook(getattr(defenses, name))


@pytest.mark.slow
def test_the_papers_purification_keeps_the_rules():
    check_hook(Purification(method="descent", steps=2))


class Narrowing(Hook):
    def before_head(self, embeddings, context):
        return {party: block[:, :2] for party, block in embeddings.items()}


class InPlace(Hook):
    def on_gradients(self, gradients, context):
        return {party: block.mul_(2) for party, block in gradients.items()}


class MaskInPlace(Hook):
    def on_embeddings(self, embeddings, context):
        context.mask[:, 0] = False
        return embeddings


class DividesByZero(Hook):
    def before_head(self, embeddings, context):
        return {party: b / b.norm(dim=1, keepdim=True) for party, b in embeddings.items()}


class MixesInAbsentBlocks(Hook):
    def before_head(self, embeddings, context):
        return dict.fromkeys(embeddings, torch.stack(list(embeddings.values())).mean(0))


class Forgetful(Hook):
    def fit(self, embeddings, context):
        self.means = {party: block.mean(0) for party, block in embeddings.items()}

    def before_head(self, embeddings, context):
        return {party: block - self.means[party] for party, block in embeddings.items()}


class FitsOnAbsentBlocks(Forgetful):
    def __init__(self):
        self.means = {}

    def state_dict(self):
        return self.means

    def load_state_dict(self, state):
        self.means = state


class SavesNumbers(Hook):
    def state_dict(self):
        return {"limit": 3.0}


class LosesAParty(Hook):
    def teams(self, parties):
        return [[party] for party in parties[1:]]


@pytest.mark.parametrize(
    ("hook", "rule"),
    [
        (Narrowing, "before_head must keep the shapes"),
        (InPlace, "on_gradients changes an input in place"),
        (MaskInPlace, "in place"),
        (DividesByZero, "NaN"),
        (MixesInAbsentBlocks, "masked block"),
        (FitsOnAbsentBlocks, "masked block.*of its fit"),
        (Forgetful, "save and load"),
        (SavesNumbers, "must return tensors"),
        (LosesAParty, "each party exactly once"),
    ],
)
def test_a_broken_rule_is_named(hook, rule):
    with pytest.raises(AssertionError, match=rule):
        check_hook(hook())


def test_the_given_hook_is_left_unfitted(quick):
    check_hook(hook := defenses.Consensus())
    assert hook.state_dict() == {}
