"""UnSplit (Erdoğan et al., 2022): fit a clone of the bottom and its inputs to the embeddings."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from flwr_vfl.devices import DeviceName, choose_device
from flwr_vfl.randomness import seeded


@dataclass(frozen=True, kw_only=True)
class UnSplit:
    """An honest-but-curious label holder that knows the bottom's architecture, and has no data.

    Attributes
    ----------
    steps : int
        Each updates the inputs and the clones.
    smoothness : float
        The weight of the images' total variation. Tables have no such prior.
    """

    steps: int = 900
    smoothness: float = 0.05
    seed: int = 0
    device: DeviceName = "auto"

    def __call__(
        self,
        architecture: Callable[[], nn.Module],
        releases: Tensor,
        shape: Sequence[int],
        bounds: tuple[float, float],
    ) -> Tensor:
        """Return a guess ``[rows, *shape]`` at the inputs.

        Parameters
        ----------
        architecture : callable
            Returns a newly initialised bottom.
        releases : Tensor
            ``[releases, rows, width]``. The first and the last get a clone each, and must be
            explained by the same inputs.
        bounds : pair of float
            The range of the inputs, such as black and white.
        """
        device = choose_device(self.device)
        targets = releases[[0, -1]].to(device, torch.float32)
        with seeded(self.seed, device):
            clones = nn.ModuleList(architecture() for _ in targets).to(targets).eval()
        rows, third = targets.new_zeros(targets.shape[1], *shape), self.steps // 3
        _, rows = self._descend(clones, rows, targets, third, None)
        # Negated inputs with negated first weights fit equally well, except for the bounds.
        mirrored = copy.deepcopy(clones)
        for clone in mirrored:
            next(clone.parameters()).data.neg_()
        fits = [
            self._descend(models, start, targets, third, bounds)
            for models, start in ((clones, rows), (mirrored, -rows))
        ]
        return min(fits, key=lambda fit: fit[0])[1].cpu()

    def _descend(
        self,
        clones: nn.ModuleList,
        start: Tensor,
        targets: Tensor,
        steps: int,
        bounds: tuple[float, float] | None,
    ) -> tuple[float, Tensor]:
        rows, loss = start.clone().requires_grad_(), torch.zeros(())
        sizes = targets.var(1, correction=0).mean(1).clamp_min(1e-12)
        optimizer = torch.optim.Adam([rows], 0.1, fused=True)
        optimizer.add_param_group({"params": list(clones.parameters()), "lr": 0.02})
        for _ in range(steps):
            optimizer.zero_grad()
            fitted = torch.stack([clone(rows) for clone in clones])
            misfit = ((fitted - targets).square().mean((1, 2)) / sizes).mean()
            # Every party standardises its rows, which fixes the scale that the clone leaves free.
            scale = rows.mean().square() + (rows.square().mean() - 1).square()
            loss = misfit + self.smoothness * _total_variation(rows) + 0.1 * scale
            loss.backward()
            optimizer.step()
            if bounds is not None:
                rows.data.clamp_(*bounds)
        return float(loss.detach()), rows.detach()


def _total_variation(rows: Tensor) -> Tensor:
    steps = (rows.diff(dim=axis) for axis in range(2, rows.ndim) if rows.shape[axis] > 1)
    return sum((step.square().mean() for step in steps), rows.new_zeros(()))
