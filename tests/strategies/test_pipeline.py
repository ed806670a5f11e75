import pytest
import torch

from flwr_vfl import Hook, HookContext, VflError
from flwr_vfl.hooks.pipeline import Pipeline


def blocks():
    return {"a": torch.ones(2, 1), "b": torch.full((2, 3), 2.0)}


def context(phase="train"):
    return HookContext(phase, ["a", "b"], torch.ones(2, 2, dtype=torch.bool))


class Centre(Hook):
    mean = None

    def fit(self, embeddings, context):
        self.mean = embeddings["a"].mean()

    def before_head(self, embeddings, context):
        return {"b": embeddings["b"], "a": embeddings["a"] - self.mean + 5}

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


class Distrust(Hook):
    def on_embeddings(self, embeddings, context):
        context.mask = context.mask & torch.tensor([[True, False], [True, True]])
        return embeddings


def with_method(name, method):
    return type("Mine", (Hook,), {name: method})()


def test_each_hook_is_fitted_on_what_the_one_before_gives_and_keeps_its_own_state():
    pipeline, restored = Pipeline([Centre(), Centre()]), Pipeline([Centre(), Centre()])
    pipeline.before_head(blocks(), context("fit"))
    restored.load_state_dict(pipeline.state_dict())
    assert [hook.mean for hook in restored.hooks] == [1, 5]


def test_blocks_stay_in_the_order_of_the_head():
    assert list(Pipeline([Centre()]).before_head(blocks(), context("fit"))) == ["a", "b"]


def test_a_masked_block_is_blank_and_teaches_nothing():
    pipeline, rows = Pipeline([Distrust()]), context()
    assert pipeline.on_embeddings(blocks(), rows)["b"].tolist() == [[0] * 3, [2] * 3]
    assert pipeline.on_gradients(blocks(), rows)["b"].tolist() == [[0] * 3, [2] * 3]
    assert rows.received["b"].eq(2).all()
    assert rows.received_mask.all()


def test_only_before_head_calls_for_a_new_head():
    assert Pipeline([Distrust(), Centre()]).changes_features
    assert not Pipeline([Distrust()]).changes_features


def test_the_last_hook_with_a_view_chooses_the_teams():
    pairs = with_method("teams", lambda self, parties: [["c", "a"], ["b"]])
    alone = with_method("teams", lambda self, parties: [[party] for party in parties])
    assert Pipeline([]).teams("abc") == [["a", "b", "c"]]
    assert Pipeline([alone, pairs, Hook()]).teams("abc") == [["a", "c"], ["b"]]
    with pytest.raises(VflError, match="exactly once"):
        Pipeline([pairs]).teams("abcd")


@pytest.mark.parametrize(
    "result", [None, torch.ones(2, 4), {"a": torch.ones(2, 1)}, blocks() | {"b": torch.ones(1, 3)}]
)
def test_a_hook_that_returns_something_else_is_named(result):
    class Careless(Hook):
        def on_embeddings(self, embeddings, context):
            return result

    with pytest.raises(VflError, match=r"Careless\.on_embeddings must return"):
        Pipeline([Careless()]).on_embeddings(blocks(), context())
