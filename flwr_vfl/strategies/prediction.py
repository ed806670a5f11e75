"""Score new rows with a stored model, over any Flower grid."""

import secrets
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from flwr.serverapp import Grid
from torch import Tensor

from flwr_vfl import storage
from flwr_vfl.data.features.preprocessing import Preprocessor
from flwr_vfl.data.sources.reading import read_table
from flwr_vfl.data.table import Table
from flwr_vfl.errors import InputError, PartyError, explain_memory
from flwr_vfl.log import logger
from flwr_vfl.models.passes import forward_frozen
from flwr_vfl.protocol.matching import prove_ids
from flwr_vfl.protocol.messages import Match, Predict
from flwr_vfl.protocol.refusals import Refusal
from flwr_vfl.settings import suggest
from flwr_vfl.strategies.columns import prediction_frame
from flwr_vfl.strategies.model import ServerModel, model_folder, tensor_like
from flwr_vfl.strategies.own_features import build_own_bottom
from flwr_vfl.strategies.settings import OWN_FEATURES, PredictionSettings
from flwr_vfl.strategies.validator import EmbeddingValidator
from flwr_vfl.transport.federation import Federation
from flwr_vfl.transport.requests import match_ids, read_embeddings
from flwr_vfl.transport.settings import CONNECTION


@explain_memory()
def predict_on_grid(
    grid: Grid, *, store: str | Path, rows: object, **settings: Any
) -> pd.DataFrame:
    """Ask the parties on `grid` for embeddings, and return one prediction per row.

    A party that is absent, or lacks a row, is named in that row's ``missing``.

    Parameters
    ----------
    store : path
        The label holder's folder, as given to `VerticalStrategy`.
    rows
        A path, DataFrame or array with the ids to score, and the label holder's own features.
    **settings
        The prediction keys in ``docs/settings.md``, such as ``model``, ``dataset``, ``certify``.
    """
    return GridPredictor.load(grid, store, settings).predict(rows)


class GridPredictor:
    """A loaded model, and the parties on a grid that it asks. Threads may share one.

    Parameters
    ----------
    reachable : iterable of str, optional
        The only parties to ask.
    """

    def __init__(
        self,
        grid: Grid,
        model: ServerModel,
        options: PredictionSettings,
        reachable: Iterable[str] | None = None,
    ) -> None:
        self.model, self.options, self._grid = model, options, grid
        manifest = model.manifest
        for name in set(options.without) - set(manifest.weights):
            raise InputError(
                f"'without' names no party {name!r:.80}. {suggest(name, [*manifest.weights])}"
            )
        wanted = set(reachable or manifest.weights) - set(options.without)
        self._asked = [party for party in manifest.parties if party in wanted]
        self._lock = threading.Lock()

    @classmethod
    def load(cls, grid: Grid, store: str | Path, settings: Mapping[str, Any]) -> Self:
        """Return a predictor for the model in the label holder's `store` that `settings` name."""
        options = PredictionSettings.parse(settings, "the prediction settings")
        return cls(grid, load_model(Path(store).expanduser(), options), options)

    def read(self, rows: object) -> Table:
        """Return the rows to score, which may be a list of ids."""
        settings = self.model.settings
        if isinstance(rows, list):
            rows = pd.DataFrame(rows, columns=list(settings.id_columns), dtype=object)
        return read_table(rows, settings, name="the rows to score")

    def predict(self, rows: object) -> pd.DataFrame:
        """Return one prediction per row."""
        table = self.read(rows)
        try:
            return self.score(table)
        except PartyError as error:
            hint = "To predict without that party, list it under 'without'."
            raise PartyError(f"{error} {hint}", error.party, error.code) from None

    def score(self, table: Table) -> pd.DataFrame:
        """Return the predictions for rows that have been read."""
        model, options = self.model, self.options
        # Sorted, so that the order of the label holder's file tells the parties nothing.
        order = np.argsort(table.ids, kind="stable")
        table = table.take(order)
        with self._lock:
            federation = Federation(self._grid, self._asked, model.settings, options.timeout)
            sent, held = _collect(federation, model, table.ids)
            frame = _frame(model, table, sent, held, options)
        return frame.iloc[np.argsort(order)].reset_index(drop=True)


def load_model(store: Path, options: PredictionSettings) -> ServerModel:
    """Return the stored model with the settings that a prediction may change."""
    changed = (options.model_fields_set | CONNECTION) - {"certify", "timeout", "without"}
    overrides = {name: getattr(options, name) for name in changed}
    model = ServerModel.load(model_folder(store, options.model), overrides)
    if options.certify and (model.task.is_regression or model.settings.defense != "rvfr"):
        raise InputError(
            "Certificates need a classification model trained with the defence 'rvfr'. Predict "
            "without certify, or train again."
        )
    return model


def _frame(
    model: ServerModel,
    table: Table,
    sent: dict[str, Tensor | None],
    held: Tensor,
    options: PredictionSettings,
) -> pd.DataFrame:
    """Return the predictions for `table`, given what the parties sent for the rows they hold."""
    manifest = model.manifest
    if manifest.preprocessing is not None and table.has_features:
        sent[OWN_FEATURES] = _embed_own(model, table, manifest.preprocessing)
        held[:, -1] = True
    screen = EmbeddingValidator(
        dict(zip(manifest.parties, manifest.widths, strict=True)), tensor_like(model.settings)
    )
    blocks, mask = screen.place(sent, manifest.parties, held)
    for party, count in (+screen.invalid).items():
        logger.warning("'%s' sent %d unusable embeddings, which count as missing.", party, count)
    for note in table.notes:
        logger.warning("%s", note)
    outcome = model.predict(blocks, mask, certify=options.certify)
    outcome.suspects |= held.to(mask.device) & ~mask
    return prediction_frame(model, table.written_ids, outcome, mask)


def _collect(
    federation: Federation, model: ServerModel, ids: np.ndarray
) -> tuple[dict[str, Tensor | None], Tensor]:
    manifest, settings, token = model.manifest, model.settings, secrets.token_hex(16)
    federation.gather()
    match = Match(token=token, purpose="predict", dataset=settings.dataset)
    found = match_ids(federation, ids.tolist(), match, settings.matching, secrets.token_bytes(32))
    held = torch.zeros(len(ids), len(manifest.parties), dtype=torch.bool)
    requests = {}
    for party, (handles, _) in found.items():
        rows = held[:, manifest.parties.index(party)] = handles >= 0
        if not rows.any():
            logger.warning("The party '%s' holds none of the ids to score.", party)
            continue
        requests[party] = Predict(
            party=party,
            model=manifest.model,
            manifest=manifest.digest,
            token=token,
            handles=handles[rows],
            proof=prove_ids(token, ids[rows.numpy()].tolist()),
        )
    replies = read_embeddings(federation.exchange(requests))
    for party in federation.absent:
        held[:, manifest.parties.index(party)] = False
    for party, reply in replies.items():
        if reply.weights != manifest.weights[party]:
            refusal = Refusal.OTHER_MODEL
            raise PartyError(
                f"The party '{party}' differs: {refusal.sentence}", party, refusal.name
            )
    return {party: reply.embeddings for party, reply in replies.items()}, held


def _embed_own(model: ServerModel, table: Table, preprocessing: dict[str, Any]) -> Tensor:
    like = tensor_like(model.settings)
    inputs = torch.from_numpy(Preprocessor.from_state(preprocessing).transform(table)).to(like)
    bottom = build_own_bottom(inputs.shape[1:], like)
    bottom.load_state_dict(storage.unnest("own", model.tensors))
    return forward_frozen(bottom, inputs)
