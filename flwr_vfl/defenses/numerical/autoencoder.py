"""RVFR's Stage 2: the robust autoencoder, fitted by alternating optimisation of Eq. 9."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from flwr_vfl.defenses.numerical.blocks import expand_mask
from flwr_vfl.defenses.numerical.pursuit import shrink_rows

_ROUNDS = 15
_STEPS_PER_ROUND = 80
_BATCH = 256
_MOST_ROWS = 20_000
_SETTLING_STEPS = 5
# λ in Eq. 9. With much less, the first term zeroes latent dimensions that a small table needs.
_OUTLIER_WEIGHT = 10


class EncoderDecoder(nn.Module):
    """``D(E(l))`` for rows ``[n, features]``, each on its own."""

    encoder: nn.Module
    decoder: nn.Module

    def forward(self, embeddings: Tensor) -> Tensor:
        reconstruction: Tensor = self.decoder(self.encoder(embeddings))
        return reconstruction


class Autoencoder(EncoderDecoder):
    """Four dense layers. The last is linear without bias, as Theorems 3 and 4 require."""

    def __init__(self, features: int, hidden: int, latent: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, latent)
        )
        self.decoder = nn.Sequential(
            nn.Linear(latent, hidden), nn.ReLU(), nn.Linear(hidden, features, bias=False)
        )


class LinearAutoencoder(EncoderDecoder):
    """Theorem 2's autoencoder: the orthogonal projection onto a subspace of width `latent`."""

    def __init__(self, features: int, latent: int) -> None:
        super().__init__()
        span = nn.Parameter(torch.randn(features, latent) / math.sqrt(features))
        self.encoder = _Orthonormal(span, transposed=False)
        self.decoder = _Orthonormal(span, transposed=True)


class _Orthonormal(nn.Module):
    def __init__(self, span: nn.Parameter, *, transposed: bool) -> None:
        super().__init__()
        self.span = span
        self.transposed = transposed

    def forward(self, rows: Tensor) -> Tensor:
        # Unlike QR, Cholesky never flips a column's sign between two steps.
        triangle = torch.linalg.cholesky(self.span.T @ self.span)
        basis: Tensor = torch.linalg.solve_triangular(triangle, self.span.T, upper=False)
        return rows @ (basis if self.transposed else basis.T)


def fit_robust_autoencoder(
    autoencoder: EncoderDecoder,
    embeddings: Tensor,
    widths: Sequence[int],
    mask: Tensor,
    *,
    generator: torch.Generator,
    paper: bool = False,
) -> Tensor:
    """Fit `autoencoder` in place by Eq. 9, and return the embeddings without their outliers.

    Minimises ``Σₖ ‖E(L)[:, k]‖₂ + λ Σⱼ ‖(H - L)[j]‖₂ + η ‖L - D(E(L))‖²`` over L and the
    weights in turn. Absent blocks of L are free, so they follow the reconstruction.

    By default the weights take 1,200 steps of Adam on at most 20,000 rows. η rises as the fit
    improves, so that only rows beyond twice the median error are changed, and their λ falls in
    inverse proportion to their error. An autoencoder with spare capacity can still learn a tight
    cluster of poisoned rows of ordinary size. Outlying rows lose their influence on the fit, but
    their clean values are not recovered.

    Parameters
    ----------
    autoencoder : EncoderDecoder
        With the dtype and device of `embeddings`.
    embeddings : Tensor
        H, ``[n, D]``, standardised. Absent blocks may hold anything.
    widths : Sequence[int]
        The width of each of the M blocks.
    mask : Tensor
        ``[n, M]``, true where a block is present.
    generator : torch.Generator
        Draws the batches.
    paper : bool
        Use appendix A.1's settings on all rows: 100 epochs on the weights and 100 alternating
        ones, λ = η = 0.1, batches of 64, SGD at 0.01 decaying by 0.99 every 10,000 steps.

    Returns
    -------
    Tensor
        L, ``[n, D]``.
    """
    present = expand_mask(mask, widths)
    observed = embeddings.detach().masked_fill(~present, 0)
    if not present.any():
        raise ValueError("There are no embeddings to fit the autoencoder on.")
    fit = _fit_as_published if paper else _fit_quickly
    with torch.enable_grad():
        low_rank = fit(autoencoder, observed, present, generator)
    autoencoder.zero_grad()
    return low_rank


def _fit_quickly(
    autoencoder: EncoderDecoder, observed: Tensor, present: Tensor, generator: torch.Generator
) -> Tensor:
    total = len(observed)
    rows = present.any(dim=1).nonzero()[:, 0]
    rows = rows[_shuffle(rows, generator)[:_MOST_ROWS]]
    target, held = observed[rows], present[rows]
    # Oversized rows start from zero. Otherwise the first steps would fit latent dimensions to them.
    threshold = 2 * _median_norm(target, held)
    low_rank: Tensor = observed * (observed.norm(dim=1, keepdim=True) <= threshold)
    estimate = low_rank[rows]
    optimizer = torch.optim.Adam(autoencoder.parameters(), 0.01, (0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _ROUNDS * _STEPS_PER_ROUND)

    for _ in range(_ROUNDS):
        # L stays within λ / 2η of the reconstruction, so choosing that distance chooses η.
        eta = _OUTLIER_WEIGHT / (2 * threshold)
        order = _shuffle(rows, generator)
        for positions in torch.arange(_STEPS_PER_ROUND * _BATCH, device=rows.device).split(_BATCH):
            batch = order[positions[: len(rows)] % len(rows)]
            optimizer.zero_grad()
            sparsity, error = _smooth_terms(autoencoder, estimate[batch], held[batch], total)
            (sparsity / eta + error).backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            threshold = 2 * _median_norm(target - autoencoder(estimate), held)
        estimate = _settle(autoencoder, estimate, target, held, threshold, total)

    rows = torch.arange(total, device=rows.device)
    for _ in range(_SETTLING_STEPS):
        for part in rows.split(4096):
            state = low_rank[part], observed[part], present[part]
            low_rank[part] = _settle(autoencoder, *state, threshold, total)
        # Most rows are complete and fit well, and so are final after one step.
        rows = (low_rank != observed).any(dim=1).nonzero()[:, 0]
    return low_rank


def _settle(
    autoencoder: EncoderDecoder,
    estimate: Tensor,
    observed: Tensor,
    present: Tensor,
    threshold: float,
    rows: int,
) -> Tensor:
    """Minimise over L, with the reconstruction held fixed and the first norm linearised."""
    estimate = estimate.detach().requires_grad_()
    latent = autoencoder.encoder(estimate)
    (pull,) = torch.autograd.grad(_sparsity(latent, rows) * len(latent), estimate)
    with torch.no_grad():
        anchor = autoencoder.decoder(latent) - pull * (threshold / _OUTLIER_WEIGHT)
        error = (observed - anchor) * present
        # With one λ for all rows, an outlier's gradient never fades, and spare capacity fits it.
        reweighted = threshold * (threshold / error.norm(dim=1, keepdim=True)).clamp_max(1)
        return torch.where(present, observed - shrink_rows(error, reweighted), anchor)


def _fit_as_published(
    autoencoder: EncoderDecoder, observed: Tensor, present: Tensor, generator: torch.Generator
) -> Tensor:
    low_rank, total = observed.clone(), len(observed)
    optimizer = torch.optim.SGD(autoencoder.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 10_000, 0.99)
    for alternating in [False] * 100 + [True] * 100:
        for batch in _shuffle(observed, generator).split(64):
            estimate, target, held = low_rank[batch], observed[batch], present[batch]
            optimizer.zero_grad()
            sparsity, error = _smooth_terms(autoencoder, estimate.requires_grad_(), held, total)
            (alternating * sparsity + 0.1 * error).backward()
            optimizer.step()
            schedule.step()
            if alternating:
                assert estimate.grad is not None
                rate = optimizer.param_groups[0]["lr"]
                with torch.no_grad():
                    moved = estimate - rate * len(batch) * estimate.grad
                    kept = target - shrink_rows((target - moved) * held, rate * 0.1)
                    low_rank[batch] = torch.where(held, kept, autoencoder(estimate))
    return low_rank


def _smooth_terms(
    autoencoder: EncoderDecoder, estimate: Tensor, present: Tensor, rows: int
) -> tuple[Tensor, Tensor]:
    """Estimate Eq. 9's first and last norms, divided by the number of `rows`, from a batch."""
    latent = autoencoder.encoder(estimate)
    error: Tensor = (estimate - autoencoder.decoder(latent)) * present
    return _sparsity(latent, rows), error.square().sum() / len(estimate)


def _sparsity(latent: Tensor, rows: int) -> Tensor:
    """Estimate ``Σₖ ‖E(L)[:, k]‖₂ / rows``: each latent dimension's norm runs over all rows."""
    norms: Tensor = latent.norm(dim=0)
    return norms.sum() / math.sqrt(len(latent) * rows)


def _median_norm(rows: Tensor, present: Tensor) -> float:
    """Return the median norm that the rows would have if complete, kept above zero."""
    squares = (rows * present).square().sum(dim=1) * rows.shape[1] / present.sum(dim=1)
    return max(math.sqrt(squares.median()), torch.finfo(rows.dtype).eps)


def _shuffle(rows: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randperm(len(rows), generator=generator, device=generator.device).to(rows.device)
