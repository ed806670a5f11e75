"""The trainings that earlier releases made for these tests, written against their public API."""

import torch

from flwr_vfl import Hook, Party, PartyHook, predict, train


class Centre(Hook):
    """Counts how often gradients leave, and subtracts each party's mean before the head."""

    def __init__(self):
        self.state = {"batches": torch.tensor(0)}

    def on_gradients(self, gradients, context):
        self.state["batches"] = self.state["batches"] + 1
        return gradients

    def fit(self, embeddings, context):
        self.state |= {party: block.mean(0) for party, block in embeddings.items()}

    def before_head(self, embeddings, context):
        return {party: block - self.state[party] for party, block in embeddings.items()}

    def after_head(self, scores, context):
        return scores * self.state["batches"] / 8

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = dict(state)


class Shift(PartyHook):
    """Adds to its party's embeddings how many gradients it has seen."""

    def __init__(self):
        self.steps = torch.tensor(0.0)

    def on_gradients(self, gradients, context):
        self.steps = self.steps + 1
        return gradients

    def on_release(self, embeddings, context):
        return embeddings + self.steps / 4

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


SMALL = {"width": 3, "bottom": {"use": "mlp", "settings": {"hidden": [6]}}}
_COMMON = {
    "labels": "binary.csv",
    "target": "y",
    "parties": "abc",
    "seed": 0,
    "rounds": 2,
    "device": "cpu",
    "head": {"use": "mlp", "settings": {"hidden": 8}},
    "party": SMALL,
}
_SHIFTED = SMALL | {"hooks": [Shift]}
_RESUMED = {"rounds": 3, "early_stopping": 0, "wire": "lossless", "parties": "ab"}

MODELS = {
    "binary-own-features": {"labels": "own.csv", "overrule": "always"},
    "multiclass": {"labels": "multiclass.csv"},
    "regression": {"labels": "regression.csv", "parties": "ab"},
    "rvfr-paper": {"defense": "rvfr-paper"},
    "vflip": {"defense": "vflip"},
    "none": {"defense": "none", "parties": "ab"},
    "hook": {"hooks": [Centre], "parties": "ab"},
    "party-hook": {
        "defense": "none",
        "parties": "ab",
        "party": _SHIFTED | {"clip": 3.0, "noise": 0.1, "max_versions": 9},
    },
}
# Interrupted after their first round.
CHECKPOINTS = {
    "unfinished": _RESUMED | {"labels": "own.csv", "hooks": [Centre], "party": _SHIFTED},
    "unfinished-batch": _RESUMED | {"defense": "none", "schedule": "batch", "batch_size": 32},
}
_SCORECARD = {"scorecard": True, "head": "additive", "party": {}, "labels": "own.csv"}
SINCE_FORMAT_2 = {
    "scorecard": _SCORECARD | {"max_influence": 2.0},
    "scorecard-multiclass": _SCORECARD | {"labels": "multiclass.csv", "party": {"hooks": [Shift]}},
    "scorecard-regression": _SCORECARD | {"labels": "regression.csv", "parties": "ab"},
    "levels": {"party": _SHIFTED | {"levels": 8}, "parties": "ab"},
    "one-shot-network": {"schedule": "one-shot", "parties": "a"},
    # Interrupted before its first round.
    "unfinished-scorecard": _SCORECARD | {"parties": "ab"},
}
MODELS |= {case: keys for case, keys in SINCE_FORMAT_2.items() if "unfinished" not in case}
CHECKPOINTS |= {case: keys for case, keys in SINCE_FORMAT_2.items() if "unfinished" in case}
_CERTIFIED = {"binary-own-features", "multiclass", "hook", "scorecard", "scorecard-regression"}


def of_format(cases, version):
    return [case for case in cases if version > 1 or case not in SINCE_FORMAT_2]


def _keys(case):
    return _COMMON | (MODELS | CHECKPOINTS)[case]


def train_case(case, data, out, **more):
    keys = _keys(case)
    parties = {name: data / f"{name}.csv" for name in keys["parties"]}
    return train(**keys | {"labels": data / keys["labels"], "parties": parties}, out=out, **more)


def predict_case(case, data, out, hooks=()):
    """Score the new rows, with `hooks` added to those that the party "a" trained with."""
    keys = _keys(case)
    parties = {name: data / f"{name}-new.csv" for name in keys["parties"]}
    if hooks:
        parties["a"] = Party(data=parties["a"], hooks=[*keys["party"].get("hooks", []), *hooks])
    more = {"certify": case in _CERTIFIED} | ({"explain": True} if "scorecard" in case else {})
    return predict(out, parties, rows=data / "own-new.csv", **more)


def embeddings_of(case, data, out):
    """Return what the party "a" releases for the new rows."""
    released = []

    class Listen(PartyHook):
        def on_release(self, embeddings, context):
            released.extend(embeddings.tolist())
            return embeddings

    predict_case(case, data, out, [Listen])
    return released
