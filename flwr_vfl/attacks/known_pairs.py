"""Regression from embeddings to rows, fitted on rows that the label holder already has."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from flwr_vfl.devices import DeviceName, choose_device

_PENALTIES = (1e-8, 1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 0.3, 1.0, 3.0, 10.0)


@dataclass(frozen=True, kw_only=True)
class KnownPairs:
    """An honest-but-curious label holder that knows some of a party's rows, and infers the rest.

    It fits kernel ridge regressions on raw and whitened embeddings. For each feature it keeps the
    one with the least leave-one-out error on the known rows. A rotation changes nothing here.
    """

    device: DeviceName = "auto"

    def __call__(
        self, known: Tensor, known_rows: Tensor, unknown: Tensor, classes: Tensor | None = None
    ) -> Tensor:
        """Return a guess at the rows behind `unknown`, in the shape and type of `known_rows`.

        Parameters
        ----------
        known, unknown : Tensor
            Everything released of each kind of row, ``[releases, rows, width]``.
        known_rows : Tensor
            ``[rows, ...]``, the party's inputs behind `known`.
        classes : Tensor, optional
            The label of each known row, then of each unknown one.
        """
        device, count = choose_device(self.device), len(known_rows)
        record = torch.cat([known, unknown], dim=1).to(device, torch.float64).nan_to_num(0, 0, 0)
        targets = known_rows.flatten(1).to(record)
        centre = targets.mean(0)
        targets = targets - centre
        best = targets.new_zeros(unknown.shape[1], targets.shape[1])
        least = targets.square().mean(0)
        for kernel in _kernels(record, count, classes):
            values, vectors = torch.linalg.eigh(kernel[:count])
            projected, across = vectors.T @ targets, kernel[count:] @ vectors
            for penalty in _PENALTIES:
                inverse = 1 / (values.clamp_min(0) + penalty)
                weights = inverse[:, None] * projected
                left_out = (vectors @ weights) / (vectors.square() @ inverse)[:, None]
                error = left_out.square().mean(0)
                best = torch.where(error < least, across @ weights, best)
                least = torch.minimum(error, least)
        return (best + centre).view(-1, *known_rows.shape[1:]).to(known_rows)


def _kernels(record: Tensor, known: int, classes: Tensor | None) -> Iterator[Tensor]:
    """Yield similarities ``[rows, known]`` between all rows and the known ones."""
    whole = record.transpose(0, 1).flatten(1)
    # Raw embeddings amplify noise least. Whitened ones expose the low-variance directions.
    views = [(whole, 0.5), (whole, 2.0), (_whiten(whole, known), 4.0)]
    views.append((_whiten(record[-1], known), 2.0))
    for view, bandwidth in views:
        view = view - view[:known].mean(0)
        view = view / view[:known].square().sum(1).mean().sqrt().clamp_min(1e-30)
        if classes is not None:
            view = torch.cat([view, 0.5 * nn.functional.one_hot(classes).to(view)], dim=1)
        distances = torch.cdist(view, view[:known]).square()
        yield 1 + view @ view[:known].T + torch.exp(-distances / bandwidth)


def _whiten(view: Tensor, known: int) -> Tensor:
    view = view - view[:known].mean(0)
    _, sizes, directions = torch.linalg.svd(view[:known], full_matrices=False)
    whitened: Tensor = view @ directions.T / (sizes + 0.01 * sizes[0]).clamp_min(1e-30)
    return whitened
