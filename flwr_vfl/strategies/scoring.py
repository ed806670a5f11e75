"""From the parties' embeddings of some rows to their predictions. Every prediction ends here."""

import threading
from collections.abc import Mapping
from functools import cached_property

import pandas as pd
import torch
from torch import Tensor, nn

from flwr_vfl import storage
from flwr_vfl.data.features.preprocessing import Preprocessor
from flwr_vfl.data.table import Table
from flwr_vfl.models.passes import forward_frozen
from flwr_vfl.strategies.columns import prediction_frame
from flwr_vfl.strategies.model import ServerModel
from flwr_vfl.strategies.own_features import build_own_model
from flwr_vfl.strategies.settings import OWN_FEATURES, PredictionSettings, tensor_like
from flwr_vfl.strategies.validator import EmbeddingValidator
from flwr_vfl.transport.rows import PartyRows


class Scorer:
    """A model with the label holder's own bottom. Calls take turns, as hooks need not be safe."""

    def __init__(self, model: ServerModel) -> None:
        self._model, self._like, self._lock = model, tensor_like(model.settings), threading.Lock()
        state = model.manifest.preprocessing
        self.preprocessor = None if state is None else Preprocessor.from_state(state)

    def own_inputs(self, table: Table) -> Tensor | None:
        """Return the label holder's own features, if the model takes any."""
        if self.preprocessor is None:
            return None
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
                sent[OWN_FEATURES], held[:, -1] = forward_frozen(self._own_bottom, inputs), True
            blocks, mask = validator.place(sent, manifest.parties, held)
            outcome = model.predict(blocks, mask, certify=options.certify)
        for party, count in (+validator.invalid).items():
            notes.append(f"'{party}' sent {count} unusable embeddings, which count as missing.")
        outcome.suspects |= held.to(mask.device) & ~mask
        return prediction_frame(model, table.written_ids, outcome, mask)

    @cached_property
    def _own_bottom(self) -> nn.Module:
        assert self.preprocessor is not None
        example = self._like.new_zeros(2, *self.preprocessor.shape)
        bottom = build_own_model(self._model.settings, example).learner.module
        bottom.load_state_dict(storage.unnest("own", self._model.tensors))
        return bottom
