"""RVFR's Stage 3: purify embeddings by gradient descent on Eq. 12 and 14."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flwr_vfl.defenses.numerical.autoencoder import EncoderDecoder
from flwr_vfl.defenses.numerical.blocks import block_norms, expand_mask
from flwr_vfl.defenses.numerical.scaling import lower_median

_PAPER_STEP = 0.01
_MOMENTUM = 0.9
_STEPS_PER_CHECK = 20
_MOST_CHECKS = 100
_ROWS_PER_CHUNK = 4096


def purify(
    autoencoder: EncoderDecoder,
    embeddings: Tensor,
    widths: Sequence[int],
    mask: Tensor,
    *,
    steps: int | None = None,
    start: Tensor | None = None,
) -> Tensor:
    """Return ``D(E(l))`` for the l that minimises ``Σᵢ ‖[h - D(E(l))]ᵢ‖₂`` (Eq. 12 and 14).

    The sum has one unsquared norm for each present block. Every row is solved on its own. With
    a nonlinear autoencoder the minimum found is a local one. Rounding error grows with the
    largest block, so in float32 bound blocks to some thousand times their usual size first.

    If `embeddings` requires a gradient, the result has one. A fixed number of steps is unrolled.
    A converged result is differentiated implicitly, as the minimiser over the latent code with
    the decoder linearised there, which is exact for a linear decoder.

    Parameters
    ----------
    autoencoder : EncoderDecoder
        Fitted to clean embeddings.
    embeddings : Tensor
        ``[n, D]``, the parties' blocks side by side. Absent blocks may hold anything.
    widths : Sequence[int]
        The width of each of the M blocks.
    mask : Tensor
        ``[n, M]``, true where a block is present.
    steps : int, optional
        Take this many steps of plain SGD at rate 0.01. The paper takes 2. By default each row
        runs until it converges, for at most 2,000 steps.
    start : Tensor, optional
        ``[n, D]``, the first l, such as Stage 2's L. By default the embeddings, with zeros for
        absent blocks.

    Returns
    -------
    Tensor
        ``[n, D]``, absent blocks filled in.
    """
    present = expand_mask(mask, widths)
    observed = embeddings.masked_fill(~present, 0)
    start = observed if start is None else start
    differentiable = observed.requires_grad
    if steps is not None:
        for _ in range(steps):
            _, gradient = _loss_and_gradient(autoencoder, start, observed, present, widths)
            start = start - _PAPER_STEP * gradient
        with torch.set_grad_enabled(differentiable):
            stepped: Tensor = autoencoder(start)
        return stepped

    with torch.no_grad():
        parts = (part.detach().split(_ROWS_PER_CHUNK) for part in (start, observed, present))
        chunks = zip(*parts, strict=True)
        latent = torch.cat([_converge(autoencoder, widths, *chunk) for chunk in chunks])
        purified: Tensor = autoencoder.decoder(latent)
    if differentiable and len(observed):
        with torch.no_grad():
            left, right = _sensitivity(autoencoder, latent, observed - purified, mask, widths)
        # Zero in value, so this adds nothing but the derivative.
        change = (observed - observed.detach())[..., None]
        purified = purified + (left @ (right @ change))[..., 0]
    return purified


def _loss_and_gradient(
    autoencoder: EncoderDecoder,
    estimate: Tensor,
    observed: Tensor,
    present: Tensor,
    widths: Sequence[int],
) -> tuple[Tensor, Tensor]:
    """Return each row's Eq. 14 ``[n]`` and its gradient ``[n, D]`` with respect to `estimate`."""
    unroll = observed.requires_grad
    with torch.enable_grad():
        # Cloned, because `estimate` may be `observed`, and only `estimate` is to be differentiated.
        estimate = estimate.clone() if unroll else estimate.detach().clone()
        estimate.requires_grad_()
        losses = block_norms((observed - autoencoder(estimate)) * present, widths).sum(dim=1)
        (gradient,) = torch.autograd.grad(losses.sum(), estimate, create_graph=unroll)
    return losses.detach(), gradient


def _converge(
    autoencoder: EncoderDecoder,
    widths: Sequence[int],
    start: Tensor,
    observed: Tensor,
    present: Tensor,
) -> Tensor:
    """Return the latent code ``E(l)`` of the best l that each row reaches.

    Eq. 14 is not differentiable at its minimum, and the gradient does not vanish near it. So
    steps are normalised, and a row's step size is halved whenever its loss stops falling.
    """
    best = start.clone()
    lowest, _ = _loss_and_gradient(autoencoder, best, observed, present, widths)
    lengths = lowest * 0.1
    # Measured against a typical block, which an oversized one cannot inflate.
    sizes = block_norms(observed, widths)
    typical = lower_median(sizes.masked_fill(sizes == 0, torch.nan), 1).nan_to_num(1.0)
    negligible = typical * torch.finfo(start.dtype).eps ** 0.5
    estimates, velocities = start.clone(), torch.zeros_like(start)

    for _ in range(_MOST_CHECKS):
        rows = (lengths > negligible).nonzero()[:, 0]
        if not len(rows):
            break
        estimate, velocity, length = estimates[rows], velocities[rows], lengths[rows]
        target, held, row_best, row_lowest = observed[rows], present[rows], best[rows], lowest[rows]
        for _ in range(_STEPS_PER_CHECK):
            losses, gradient = _loss_and_gradient(autoencoder, estimate, target, held, widths)
            row_best = torch.where((losses < row_lowest)[:, None], estimate, row_best)
            row_lowest = torch.fmin(row_lowest, losses)
            direction = torch.nn.functional.normalize(gradient, dim=1)
            velocity = velocity.lerp(direction, 1 - _MOMENTUM)
            estimate = estimate - length[:, None] * velocity
        stalled = lowest[rows] - row_lowest <= 0.01 * length
        lengths[rows] = torch.where(stalled, length / 2, length)
        estimates[rows], velocities[rows] = estimate, velocity
        best[rows], lowest[rows] = row_best, row_lowest
    latent: Tensor = autoencoder.encoder(best)
    return latent


def _sensitivity(
    autoencoder: EncoderDecoder,
    latent: Tensor,
    residual: Tensor,
    mask: Tensor,
    widths: Sequence[int],
) -> tuple[Tensor, Tensor]:
    """Return ``J`` and ``(JᵀCJ)⁻¹ JᵀC``, whose product is the minimiser's derivative in h.

    J ``[n, D, latent]`` is the decoder's Jacobian, and C the curvature of Eq. 14 in the residual.
    """
    tangents: Tensor = torch.func.vmap(torch.func.jacrev(autoencoder.decoder))(latent).double()
    # A block that fits exactly has infinite curvature. Smoothing the norm at zero bounds it.
    kink = 1e-4 * block_norms(autoencoder.decoder(latent), widths).mean(dim=1).double() + 1e-12
    curved = []
    blocks = residual.double().split(list(widths), 1), tangents.split(list(widths), 1), mask.T
    for error, tangent, held in zip(*blocks, strict=True):
        norm = (error.square().sum(dim=1) + kink**2).sqrt()[:, None, None]
        unit = error[..., None] / norm
        curved.append((tangent - unit @ (unit.mT @ tangent)) / norm * held[:, None, None])
    weighted = torch.cat(curved, dim=1)
    inverse: Tensor = torch.linalg.pinv(tangents.mT @ weighted, rtol=1e-10, hermitian=True)
    return tangents.to(latent.dtype), (inverse @ weighted.mT).to(latent.dtype)
