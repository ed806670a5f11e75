"""UnSplit (Erdoğan et al., 2022): fit a clone of the bottom and its inputs to the embeddings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from flwr_vfl.devices import DeviceName, choose_device
from flwr_vfl.randomness import seeded


@dataclass(frozen=True, kw_only=True)
class UnSplit:
    """An honest label holder that knows the bottom's architecture, and has no data.

    Attributes
    ----------
    steps : int
        Each updates the inputs and the clones.
    smoothness : float
        The weight of the images' total variation. Tables have no such prior.
    """

    steps: int = 1000
    smoothness: float = 0.01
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
        sizes = targets.square().mean((1, 2)).clamp_min(1e-12)
        with seeded(self.seed, device):
            clones = nn.ModuleList(architecture() for _ in targets).to(targets).eval()
        rows = targets.new_zeros(targets.shape[1], *shape, requires_grad=True)
        groups = [{"params": [rows], "lr": 0.03}, {"params": list(clones.parameters())}]
        optimizer = torch.optim.Adam(groups, 0.01, fused=True)
        for _ in range(self.steps):
            optimizer.zero_grad()
            fitted = torch.stack([clone(rows) for clone in clones])
            misfit = ((fitted - targets).square().mean((1, 2)) / sizes).mean()
            (misfit + self.smoothness * _total_variation(rows)).backward()
            optimizer.step()
            with torch.no_grad():
                rows.clamp_(*bounds)
        return rows.detach().cpu()


def _total_variation(rows: Tensor) -> Tensor:
    steps = (rows.diff(dim=axis) for axis in range(2, rows.ndim) if rows.shape[axis] > 1)
    return sum((step.square().mean() for step in steps), rows.new_zeros(()))
