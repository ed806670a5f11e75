"""Boosted trees from LightGBM, stored in its text format."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flwr_vfl.data.features.layout import Column
from flwr_vfl.data.names import Names
from flwr_vfl.errors import InputError
from flwr_vfl.learners.estimator import Estimator, Floats, Problem
from flwr_vfl.learners.tree_parameters import lightgbm, main_parameters
from flwr_vfl.store import storage

_RATE, _MOST_ROUNDS, _PATIENCE = 0.1, 400, 15
_OBJECTIVES = {"logistic": "binary", "softmax": "multiclass", "squared": "regression"}
_DETERMINISTIC = {"deterministic": True, "force_col_wise": True, "verbosity": -1}
_THREADS = re.compile(r"\[num_threads: -?\d+\]\n")


class BoostedTrees(Estimator):
    """Trees on each column's quantities, and on its identities as LightGBM's categories.

    Parameters
    ----------
    monotone : mapping
        By column, 1 if the score may only rise with it, and -1 if it may only fall.
    **parameters
        LightGBM's, in place of ours. They are checked by `fit`, so that a stored model loads.
    """

    def __init__(
        self, columns: Sequence[Column], monotone: Mapping[str, int], **parameters: Any
    ) -> None:
        self._columns, self._parameters = columns, parameters
        names = Names([column.name for column in columns], "the columns in use")
        signs = {names.require(name, "column for 'monotone'"): s for name, s in monotone.items()}
        for column in columns:
            if column.is_category and column.name in signs:
                raise InputError(
                    f"'monotone' names '{column.name}', which is read as categories, and those "
                    "have no order. Read it as a number under 'columns', or leave it out.",
                    key="monotone",
                )
        self._signs = [signs.get(column.name, 0) for column in columns]
        self._boosters: list[lightgbm.Booster] = []
        self._has_both_readings = True

    def fit(self, train: Problem, held_out: Problem) -> None:
        """Boost until the loss of `held_out` stops falling."""
        if any(self._signs) and train.loss == "softmax":
            raise InputError(
                "'monotone' needs two classes or a regression. Leave it out.", key="monotone"
            )
        outputs = range(train.targets.shape[1])
        groups = [slice(i, i + 1) for i in outputs] if train.loss == "squared" else [slice(None)]
        self._has_both_readings = True
        self._boosters = [self._boost(train, held_out, group) for group in groups]

    def predict(self, inputs: Floats) -> Floats:
        """Return the scores ``[rows, outputs]``."""
        return np.hstack(self._raw(inputs, raw_score=True))

    def contributions(self, inputs: Floats) -> Floats:
        """Return TreeSHAP values, ``[rows, outputs, columns]``."""
        values = np.hstack(self._raw(inputs, pred_contrib=True))
        sizes = [part.shape[1] for pair in self._readings(inputs[:1]) for part in pair]
        values = values.reshape(len(inputs), -1, sum(sizes) + 1)[:, :, :-1]
        return np.add.reduceat(values, np.cumsum([0, *sizes])[:-1:2], axis=2)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the boosters as text, without the one line that depends on the machine."""
        texts = [_THREADS.sub("", booster.model_to_string()) for booster in self._boosters]
        mark = {"readings": torch.tensor(2)} if self._has_both_readings else {}
        return {"boosters": storage.pack_json(texts)} | mark

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` returned."""
        texts, self._has_both_readings = storage.unpack_json(state["boosters"]), "readings" in state
        self._boosters = [lightgbm.Booster(model_str=text) for text in texts]

    def _boost(self, train: Problem, held_out: Problem, outputs: slice) -> lightgbm.Booster:
        def dataset(rows: Problem, reference: lightgbm.Dataset | None) -> lightgbm.Dataset:
            targets, offset = rows.targets[:, outputs].copy(), rows.offset[:, outputs].copy()
            return lightgbm.Dataset(
                self._table(rows.inputs),
                targets.argmax(1) if rows.loss == "softmax" else targets[:, 0],
                reference,
                rows.weights,
                init_score=offset if rows.loss == "softmax" else offset[:, 0],
                categorical_feature=np.flatnonzero(is_identity).tolist(),
            )

        sizes = [part.shape[1] for pair in self._readings(train.inputs[:1]) for part in pair]
        is_identity = np.repeat([False, True] * len(self._columns), sizes)
        signs = np.repeat([[sign, 0] for sign in self._signs], sizes).tolist()
        settings = self._settings(train)
        settings["monotone_constraints"] = signs if any(signs) else []
        data = dataset(train, None)
        try:
            return lightgbm.train(settings, data, valid_sets=[dataset(held_out, data)])
        except (lightgbm.basic.LightGBMError, TypeError, ValueError) as error:
            raise InputError(f"LightGBM refused: {error} Check the learner's settings.") from error

    def _settings(self, train: Problem) -> dict[str, Any]:
        given = main_parameters(self._parameters)
        rows, is_value = len(train.inputs), train.loss == "squared"
        # A leaf must be small enough to hold a part of the rarest class alone.
        counts = np.concatenate([train.targets.sum(0), (1 - train.targets).sum(0)])
        rarest = rows if is_value else counts[counts > 0].min()
        leaf = int(np.clip(min(rows // 40, rarest // 4), 1, 5 if is_value else 30))
        # With many rows of every class, fewer and longer steps lose little and save most of the
        # time. A rare class needs short ones.
        step = float(np.clip(min(rows, 2 * rarest) / 60_000, 1, 2.5))
        weighted = np.concatenate(
            [train.weights @ part for part in (train.targets, 1 - train.targets)]
        )
        rarity = max(
            rows / rarest, train.weights.sum() / weighted[weighted > 0].min(initial=np.inf)
        )
        most_identities = max(1, *(column.identity_count for column in self._columns))
        defaults = {
            "num_iterations": round(_MOST_ROUNDS / (1 if "learning_rate" in given else step)),
            "early_stopping_round": _PATIENCE,
            "learning_rate": _RATE * step,
            "num_leaves": 31 if is_value else 12,
            "min_data_in_leaf": leaf,
            "min_data_per_group": leaf,
            # LightGBM never splits on a category with fewer rows than this.
            "cat_smooth": float(np.clip(rows / most_identities / 3, 1, 10)),
            "min_data_in_bin": 1,
            # A heavy tail, or a rare class, needs bins of its own.
            "max_bin": 1023 if is_value else int(np.clip(10 * rarity, 255, 2047)),
            "lambda_l2": 0 if is_value else min(5, rows / 200),
            "feature_fraction_bynode": 0.8,
            "seed": train.seed,
        }
        fixed = {
            "objective": _OBJECTIVES[train.loss],
            "num_class": train.targets.shape[1] if train.loss == "softmax" else 1,
            "num_threads": torch.get_num_threads(),
        }
        return defaults | given | fixed | _DETERMINISTIC

    def _raw(self, inputs: Floats, **kind: Any) -> list[Floats]:
        table, threads = self._table(inputs), torch.get_num_threads()
        parts = (booster.predict(table, num_threads=threads, **kind) for booster in self._boosters)
        return [np.asarray(part).reshape(len(inputs), -1) for part in parts]

    def _table(self, inputs: Floats) -> Floats:
        return np.hstack([p for pair in self._readings(inputs) for p in pair], dtype=np.float32)

    def _readings(self, inputs: Floats) -> Iterator[tuple[Floats, Floats]]:
        """Yield each column's quantities and identities, ``[rows, any]`` and ``[rows, 0 or 1]``.

        Stored trees of format 2 have one of the two. Both are NaN where there is none.
        """
        features = inputs.reshape(len(inputs), -1)
        for column, sign in zip(self._columns, self._signs, strict=True):
            values, codes = column.quantities(features), features[:, :0]
            if sign or not self._has_both_readings:
                values = values[:, :1]
            # Blanks alone need no identity, since LightGBM keeps NaN apart.
            has_identities = self._has_both_readings and column.identity_count > min(
                column.flags, 1
            )
            if column.is_category or has_identities:
                found = column.identities(features)[:, None]
                # A value of a monotone column must count by its order alone.
                is_known = (found >= 0) & (np.isnan(values) if sign else True)
                codes = np.where(is_known, found, np.nan).astype(np.float32)
            yield values, codes
