"""How close a reconstruction comes to the real rows, beside guesses that need no attack."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from flwr_vfl.data.features.array_encoders import ImageEncoder
from flwr_vfl.data.features.preprocessing import Preprocessor

LINEUP = 100
_SHOWN = 10
_WINDOW, _SIGMA = 11, 1.5


@dataclass
class Leak:
    """The scores of one reconstruction.

    Attributes
    ----------
    mse : float
        Of pixels from 0 to 1, or of a table's scaled features.
    identified : float
        How often a reconstruction is nearest to its own original, among `lineup` originals.
    ceiling : float, optional
        For a party with levels, the most that any attack could identify from the same release.
    columns : dict
        For a table, the share of each column's variance that was recovered (R²).
    pictures : Tensor, optional
        For images, a few originals and their reconstructions, ``[2, n, channels, rows, columns]``.
    """

    mse: float
    identified: float
    lineup: int
    ceiling: float | None = None
    ssim: float | None = None
    columns: dict[str, float] = field(default_factory=dict)
    pictures: Tensor | None = None

    def figures(self) -> dict[str, object]:
        """Return the scores as JSON."""
        return {k: v for k, v in vars(self).items() if k != "pictures" and v not in (None, {})}


@dataclass
class Scorer:
    """A party's rows as features ``[rows, ...]``, with their classes if there are labels."""

    preprocessor: Preprocessor
    inputs: Tensor
    classes: Tensor | None

    @property
    def has_images(self) -> bool:
        """Whether the rows are images."""
        return isinstance(self.preprocessor.array, ImageEncoder)

    def score(self, rows: Tensor, guess: Tensor) -> Leak:
        """Compare `guess` with the inputs of `rows`."""
        truth = self.inputs[rows]
        guess = guess.to(truth).nan_to_num(0, 0, 0).clamp(self.inputs.min(), self.inputs.max())
        if self.has_images:
            restore = self.preprocessor.restore_image
            truth, guess = (torch.from_numpy(restore(x.numpy())) for x in (truth, guess))
        leak = Leak(
            mse=float((guess - truth).square().mean()),
            identified=identification(truth, guess),
            lineup=min(LINEUP, len(rows)),
        )
        if self.has_images:
            leak.ssim = ssim(truth, guess)
            leak.pictures = torch.stack([truth[:_SHOWN], guess[:_SHOWN]])
        else:
            leak.columns = recovery(truth, guess, self.preprocessor.feature_names)
        return leak

    def score_in_any_colours(self, rows: Tensor, guess: Tensor) -> Leak:
        """Score images after the one rotation or reflection of their channels that fits best.

        An attacker without known pairs cannot tell which channel is which, nor an image from its
        negative. Such a picture is far from the original pixel by pixel, and gives as much away.
        """
        if self.has_images:
            truth = self.inputs[rows]
            guess = guess.to(truth).nan_to_num(0, 0, 0)
            left, _, right = torch.linalg.svd(torch.einsum("nahw,nbhw->ab", truth, guess))
            guess = torch.einsum("ab,nbhw->nahw", left @ right, guess)
        return self.score(rows, guess)

    def baselines(self, rows: Tensor) -> dict[str, Leak]:
        """Score guessing the other rows' mean for `rows`, and the mean of each one's class."""
        others = torch.ones(len(self.inputs), dtype=torch.bool).index_fill(0, rows, False)
        guess = self.inputs[others].mean(0).expand_as(self.inputs[rows]).clone()
        baselines = {"mean": self.score(rows, guess)}
        if self.classes is not None:
            for label in self.classes[others].unique():
                mean = self.inputs[others & (self.classes == label)].mean(0)
                guess[self.classes[rows] == label] = mean
            baselines["class-mean"] = self.score(rows, guess)
        return baselines


def identification(truth: Tensor, guess: Tensor) -> float:
    """Return how often a guess is nearest to its own row, in line-ups of `LINEUP` rows.

    Identical rows share the credit. Rows that fill no further line-up are left out.
    """
    size, hits = min(LINEUP, len(truth)), []
    for start in range(0, len(truth) - size + 1, size):
        rows, guesses = (x[start : start + size].flatten(1).double() for x in (truth, guess))
        distances = torch.cdist(guesses, rows, compute_mode="donot_use_mm_for_euclid_dist")
        nearest = distances == distances.amin(1, keepdim=True)
        hits.append(nearest.diagonal() / nearest.sum(1))
    return float(torch.cat(hits).mean())


def most_identifiable(released: Tensor) -> float:
    """Return the bound on `identification` by rows' `released` values: one row for each value."""
    size = min(LINEUP, len(released))
    lineups = released[: len(released) // size * size].split(size)
    return sum(len(lineup.unique(dim=0)) for lineup in lineups) / (size * len(lineups))


def ssim(truth: Tensor, guess: Tensor) -> float:
    """Return the mean structural similarity (Wang et al., 2004) of images from 0 to 1."""
    size = min(_WINDOW, *truth.shape[2:])
    bell = torch.exp(-((torch.arange(size) - (size - 1) / 2) ** 2) / (2 * _SIGMA**2))
    window = torch.outer(bell, bell).to(truth)[None, None] / bell.sum() ** 2
    x, y = (images.flatten(0, 1)[:, None] for images in (truth, guess))
    mean_x, mean_y, xx, yy, xy = (
        nn.functional.conv2d(values, window) for values in (x, y, x * x, y * y, x * y)
    )
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    brightness = (2 * product + 0.01**2) / (squares + 0.01**2)
    structure = (2 * (xy - product) + 0.03**2) / (xx + yy - squares + 0.03**2)
    return float((brightness * structure).mean())


def recovery(truth: Tensor, guess: Tensor, names: list[str]) -> dict[str, float]:
    """Return R², or 0 if it is negative, for each column that varies. `names` are by feature."""
    errors, variances = (guess - truth).square().mean(0), truth.var(0, correction=0)
    totals: dict[str, tuple[float, float]] = {}
    for name, error, variance in zip(names, errors.tolist(), variances.tolist(), strict=True):
        before = totals.get(name, (0.0, 0.0))
        totals[name] = before[0] + error, before[1] + variance
    return {name: max(0.0, 1 - error / total) for name, (error, total) in totals.items() if total}
