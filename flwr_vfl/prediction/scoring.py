"""From the parties' embeddings of some rows to their predictions. Every prediction ends here."""

import threading
from collections.abc import Mapping
from functools import cached_property

import pandas as pd
import torch
from torch import Tensor

from flwr_vfl.data.features.preprocessing import Preprocessor
from flwr_vfl.data.table import Table
from flwr_vfl.hooks.server import Blocks
from flwr_vfl.learners.cross_fitting import CrossFitted, occlusion
from flwr_vfl.learners.learner import Learner
from flwr_vfl.model_settings import OWN_FEATURES, tensor_like
from flwr_vfl.prediction.columns import points_columns, prediction_frame
from flwr_vfl.prediction.explanations import explain, explained_score, name_reasons, read_codes
from flwr_vfl.prediction.model import Outcome, ServerModel
from flwr_vfl.prediction.own_model import build_own_model
from flwr_vfl.prediction.settings import PredictionSettings
from flwr_vfl.schedules import SCHEDULES
from flwr_vfl.schedules.validator import EmbeddingValidator
from flwr_vfl.store import storage
from flwr_vfl.transport.rows import PartyRows


class Scorer:
    """A model with the label holder's own bottom. It locks: hooks need not be thread-safe."""

    def __init__(self, model: ServerModel) -> None:
        self._model, self._like, self._lock = model, tensor_like(model.settings), threading.Lock()
        state = model.manifest.preprocessing
        self.preprocessor = None if state is None else Preprocessor.from_state(state)

    def own_inputs(self, table: Table) -> Tensor | None:
        """Return the label holder's own features, if the model takes any."""
        if self.preprocessor is None:
            return None
        self.preprocessor.check(table)
        return torch.from_numpy(self.preprocessor.transform(table)).to(self._like)

    def score(
        self,
        table: Table,
        inputs: Tensor | None,
        rows: Mapping[str, PartyRows],
        options: PredictionSettings,
        notes: list[str],
    ) -> pd.DataFrame:
        """Return the predictions for `table`, and add any warnings to `notes`.

        Parameters
        ----------
        inputs : Tensor, optional
            What `own_inputs` returned.
        rows : mapping
            For each party that was asked, one row for each of `table`.
        """
        model, manifest = self._model, self._model.manifest
        held = torch.zeros(len(table), len(manifest.parties), dtype=torch.bool)
        sent: dict[str, Tensor] = {}
        for party, answer in rows.items():
            held[:, manifest.parties.index(party)] = torch.from_numpy(answer.held)
            sent[party] = torch.from_numpy(answer.embeddings[answer.held])
        widths = dict(zip(manifest.parties, manifest.widths, strict=True))
        validator = EmbeddingValidator(widths, self._like)
        with self._lock:
            if inputs is not None:
                sent[OWN_FEATURES], held[:, -1] = self._own_learner.embed(inputs), True
            blocks, mask = validator.place(sent, manifest.parties, held)
            outcome = model.predict(blocks, mask, certify=options.certify)
        for party, count in (+validator.invalid).items():
            notes.append(f"'{party}' sent {count} unusable embeddings, which count as missing.")
        outcome.suspects |= held.to(mask.device) & ~mask
        frame = prediction_frame(model, table.written_ids, outcome, mask)
        if not options.explain:
            return frame
        with self._lock:
            # Held once, so that no coalition of the explanation works out an interval of its own.
            blocks, mask = model.held(blocks, mask, options.certify)
            explanation = explain(
                model, blocks, mask, outcome, options.certify and not model.tries()
            )
            own = {} if inputs is None else self._own_columns(inputs, blocks, mask, outcome)
        codes = {party: read_codes(answer.extra) for party, answer in rows.items()}
        reasons = name_reasons(explanation, manifest.parties, own, codes)
        return frame.assign(**points_columns(model, explanation), reasons=reasons)

    def _own_columns(
        self, inputs: Tensor, blocks: Blocks, mask: Tensor, outcome: Outcome
    ) -> dict[str, Tensor]:
        """Return each own column's part of what the points sum to, up to a common factor."""
        assert self.preprocessor is not None
        model, learner, columns = self._model, self._own_learner, self.preprocessor.layout

        def score(inputs: Tensor) -> Tensor:
            changed = model.predict(blocks | {OWN_FEATURES: learner.embed(inputs)}, mask)
            return explained_score(model, changed.scores, outcome)

        sends_scores = SCHEDULES[model.settings.schedule].sends_scores
        is_one_score = sends_scores and model.task.kind != "multiclass"
        if model.has_points and is_one_score and isinstance(learner, CrossFitted):
            parts = learner.contributions(inputs)[:, 0]
        else:
            parts = occlusion(score, inputs, columns)
        return {column.name: parts[:, index] for index, column in enumerate(columns)}

    @cached_property
    def _own_learner(self) -> Learner:
        assert self.preprocessor is not None
        model = self._model
        learner = build_own_model(model.settings, model.task, self.preprocessor).learner
        learner.module.load_state_dict(storage.unnest("own", model.tensors))
        return learner
