"""Parties that know the finished model and every other party's data: RVFR's threat model.

They read a simulated job's folder, so they attack predictions, not training.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from flwr_vfl.attacks.adaptive import AdaptiveAttack
from flwr_vfl.clients.model import PartyModel, Record
from flwr_vfl.clients.settings import PartySettings
from flwr_vfl.clients.store import Store
from flwr_vfl.data.features.preprocessing import Preprocessor
from flwr_vfl.data.labels.reading import Target
from flwr_vfl.data.sources.reading import read_table
from flwr_vfl.errors import InputError
from flwr_vfl.hooks.party import PartyContext, PartyHook
from flwr_vfl.hooks.server import Blocks
from flwr_vfl.models.passes import forward_frozen
from flwr_vfl.prediction.model import ServerModel
from flwr_vfl.store.layout import JobFolder


@dataclass(kw_only=True)
class Insider(PartyHook):
    """A party that can run the model itself, though without the label holder's own features.

    Attributes
    ----------
    folder : path
        The folder that ``train`` wrote.
    data : mapping
        Every party's data for the rows being predicted, the attacker's included.
    target : str, optional
        The class to steer towards. By default, any class but the honest prediction.
    """

    folder: str | Path
    data: Mapping[str, Any]
    target: str | None = None
    model: str = "default"

    def observe(self, ids: Sequence[str]) -> tuple[ServerModel, Blocks, Tensor, Tensor]:
        """Return the model, the honest blocks and mask of `ids`, and the labels to attack."""
        model = ServerModel.load(JobFolder(Path(self.folder)).holder.model(self.model).folder)
        manifest, like = model.manifest, model.tensors["baseline"]
        mask = torch.zeros(len(ids), len(manifest.parties), dtype=torch.bool)
        blocks = {}
        for column, (party, width) in enumerate(
            zip(manifest.parties, manifest.widths, strict=True)
        ):
            blocks[party] = like.new_zeros(len(ids), width)
            if party in self.data:
                mask[:, column], embeddings = self._embed(party, manifest.half_of(party)[0], ids)
                blocks[party][mask[:, column]] = embeddings.to(like)
        mask = mask.to(like.device)
        labels = model.task.decide(model.predict(blocks, mask).scores)
        if self.target is not None:
            classes = Target.from_state(manifest.target).classes
            if str(self.target) not in classes:
                raise InputError(f"The attack's target must be one of {classes}.")
            labels = torch.full_like(labels, classes.index(str(self.target)))
        return model, blocks, mask, labels

    def _embed(self, party: str, model: str, ids: Sequence[str]) -> tuple[Tensor, Tensor]:
        store = Store(JobFolder(Path(self.folder)).party(party).folder)
        record, tensors = Record.load(store.files.model(model).folder)
        settings = PartySettings.parse(record.settings | {"hooks": ()}, party)
        own = PartyModel(record, settings, store)
        own.load_final(tensors)
        table = read_table(self.data[party], settings)
        rows = pd.Index(table.ids).get_indexer(pd.Index(ids, dtype=object))
        inputs = Preprocessor.from_state(record.preprocessing).transform(
            table.take(rows[rows >= 0])
        )
        embeddings = forward_frozen(own.bottom, torch.from_numpy(inputs).to(own.example))
        return torch.from_numpy(rows >= 0), own.to_levels(embeddings)


@dataclass(kw_only=True)
class WhiteBox(Insider):
    """Send the worst embedding that `AdaptiveAttack` finds. Give it to every colluder.

    With `liars` alone this is threat model A (Eq. 4), with `absent` alone B (Eq. 5), and with
    both C (Eq. 6).
    """

    liars: Sequence[str] = ()
    absent: Sequence[str] = ()
    certify: bool = False

    def on_release(self, embeddings: Tensor, context: PartyContext) -> Tensor:
        """Return this colluder's part of the attack."""
        if context.phase != "predict":
            return embeddings
        blocks, mask = AdaptiveAttack(
            *self.observe(context.ids),
            self.liars if self.liars or self.absent else [context.party],
            absent=self.absent,
            targeted=self.target is not None,
            certify=self.certify,
        ).run()
        present = mask[:, list(blocks).index(context.party), None]
        return blocks[context.party].where(present, torch.nan).to(embeddings)


@dataclass(kw_only=True)
class Fgsm(Insider):
    """Move each input by `epsilon` along the sign of the loss's gradient (appendix A.1 of RVFR).

    `epsilon` is in the units of the bottom's inputs, which are standardised.
    """

    epsilon: float = 0.1

    def on_inputs(self, inputs: Tensor, context: PartyContext) -> Tensor:
        """Return the perturbed inputs."""
        if context.phase != "predict":
            return inputs
        model, blocks, mask, labels = self.observe(context.ids)
        if model.task.is_regression:
            labels = labels - 1  # At the prediction itself the loss is flat.
        signs = []
        for rows in torch.arange(len(inputs)).split(512):
            chunk = inputs[rows].requires_grad_()
            seen = {party: block[rows] for party, block in blocks.items()}
            own = context.bottom.eval()(chunk).to(seen[context.party])
            is_smooth = own.requires_grad
            seen[context.party] = own.requires_grad_()
            scores = model.scores(seen, model.context("predict", mask[rows]))
            # The sum with zero gives a gradient even where the defence has cut the path.
            loss = model.task.losses(scores, labels[rows]).sum() + 0 * own.sum()
            (slope,) = torch.autograd.grad(loss, chunk if is_smooth else own)
            slope = slope if is_smooth else self._differences(context.bottom, chunk.detach(), slope)
            signs.append(slope.sign())
        return inputs + (-1 if self.target is not None else 1) * self.epsilon * torch.cat(signs)

    def _differences(self, bottom: nn.Module, inputs: Tensor, slope: Tensor) -> Tensor:
        """Return the loss's slope in the `inputs` of a model without gradients, such as trees."""
        steps = self.epsilon * torch.eye(inputs[0].numel()).to(inputs).view(-1, *inputs.shape[1:])
        changes = ((bottom(inputs + step) - bottom(inputs - step)).to(slope) for step in steps)
        return torch.stack([(c * slope).sum(1) for c in changes], 1).to(inputs).view_as(inputs)
