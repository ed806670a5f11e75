"""Boosted trees from LightGBM, stored in its text format."""

from collections.abc import Mapping, Sequence
from typing import Any

import lightgbm
import numpy as np
import torch
from torch import Tensor

from flwr_vfl.data.features.layout import Column
from flwr_vfl.data.names import Names
from flwr_vfl.errors import InputError
from flwr_vfl.learners.estimator import Estimator, Floats, Problem
from flwr_vfl.store import storage

_RATE, _MOST_ROUNDS, _PATIENCE = 0.1, 400, 15
_OBJECTIVES = {"logistic": "binary", "softmax": "multiclass", "squared": "regression"}
_DETERMINISTIC = {"deterministic": True, "force_col_wise": True, "verbosity": -1}


class BoostedTrees(Estimator):
    """Trees on the table's columns, with categories and missing values as LightGBM's own.

    Parameters
    ----------
    monotone : mapping
        By column, 1 if the score may only rise with it, and -1 if it may only fall.
    **parameters
        LightGBM's, in place of ours.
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

    def fit(self, train: Problem, held_out: Problem) -> None:
        """Boost until the loss of `held_out` stops falling."""
        if any(self._signs) and train.loss == "softmax":
            raise InputError(
                "'monotone' needs two classes or a regression. Leave it out.", key="monotone"
            )
        outputs = range(train.targets.shape[1])
        groups = [slice(i, i + 1) for i in outputs] if train.loss == "squared" else [slice(None)]
        self._boosters = [self._boost(train, held_out, group) for group in groups]

    def predict(self, inputs: Floats) -> Floats:
        """Return the scores ``[rows, outputs]``."""
        return np.hstack(self._raw(inputs, raw_score=True))

    def contributions(self, inputs: Floats) -> Floats:
        """Return TreeSHAP values, ``[rows, outputs, columns]``."""
        values = np.hstack(self._raw(inputs, pred_contrib=True))
        return values.reshape(len(inputs), -1, len(self._columns) + 1)[:, :, :-1]

    def state_dict(self) -> dict[str, Tensor]:
        """Return the boosters as text."""
        return {"boosters": storage.pack_json([b.model_to_string() for b in self._boosters])}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` returned."""
        texts = storage.unpack_json(state["boosters"])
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
                categorical_feature=[i for i, c in enumerate(self._columns) if c.is_category],
            )

        data, stop = dataset(train, None), lightgbm.early_stopping(_PATIENCE, verbose=False)
        settings, rounds = self._settings(train)
        try:
            return lightgbm.train(
                settings, data, rounds, [dataset(held_out, data)], callbacks=[stop]
            )
        except lightgbm.basic.LightGBMError as error:
            raise InputError(f"LightGBM refused: {error} Check the learner's settings.") from error

    def _settings(self, train: Problem) -> tuple[dict[str, Any], int]:
        """Return LightGBM's parameters, and the most rounds."""
        rows, is_value = len(train.inputs), train.loss == "squared"
        # A leaf must be small enough to hold a part of the rarest class alone.
        counts = np.concatenate([train.targets.sum(0), (1 - train.targets).sum(0)])
        rarest = rows if is_value else counts[counts > 0].min()
        leaf = int(np.clip(min(rows // 40, rarest // 4), 1, 5 if is_value else 30))
        # With many rows of every class, fewer and longer steps lose little and save most of the
        # time. A rare class needs short ones.
        step = float(np.clip(min(rows, 2 * rarest) / 60_000, 1, 2.5))
        rounds = _MOST_ROUNDS if "learning_rate" in self._parameters else round(_MOST_ROUNDS / step)
        defaults = {
            "learning_rate": _RATE * step,
            "num_leaves": 31 if is_value else 12,
            "min_data_in_leaf": leaf,
            "min_data_per_group": leaf,
            "min_data_in_bin": 1,
            # A heavy tail, or a rare class, needs bins of its own.
            "max_bin": 1023 if is_value else int(np.clip(10 * rows / rarest, 255, 2047)),
            "lambda_l2": 0 if is_value else min(5, rows / 200),
            "feature_fraction_bynode": 0.8,
            "seed": train.seed,
        }
        fixed = {
            "objective": _OBJECTIVES[train.loss],
            "num_class": train.targets.shape[1] if train.loss == "softmax" else 1,
            "monotone_constraints": self._signs if any(self._signs) else [],
            "num_threads": torch.get_num_threads(),
        }
        return defaults | self._parameters | fixed | _DETERMINISTIC, rounds

    def _raw(self, inputs: Floats, **kind: Any) -> list[Floats]:
        table, threads = self._table(inputs), torch.get_num_threads()
        parts = (booster.predict(table, num_threads=threads, **kind) for booster in self._boosters)
        return [np.asarray(part).reshape(len(inputs), -1) for part in parts]

    def _table(self, inputs: Floats) -> Floats:
        """Return one value per column: a category's number, or NaN where it is missing."""
        features = inputs.reshape(len(inputs), -1)
        table = np.empty((len(inputs), len(self._columns)), np.float32)
        for index, column in enumerate(self._columns):
            if column.is_category:
                identities = column.identities(features)
                table[:, index] = np.where(identities < 0, np.nan, identities)
            else:
                table[:, index] = column.quantities(features)[:, 0]
        return table
