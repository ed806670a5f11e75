"""The published image sets, from an ``.npz`` file or through torchvision."""

from pathlib import Path

import numpy as np

from flwr_vfl.errors import InputError


def published_images(
    archive: Path, kind: str, root: Path, download: bool
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the training and the test part, each as pixels and class numbers.

    They come from `archive` if it exists, and otherwise from torchvision's class `kind` in `root`.
    """
    if archive.exists():
        with np.load(archive) as file:
            return [(file[f"x_{part}"], file[f"y_{part}"]) for part in ("train", "test")]
    from torchvision import datasets

    try:
        sets = [getattr(datasets, kind)(root, train, download=download) for train in (True, False)]
    except (RuntimeError, OSError) as error:
        hint = error if download else "Check the path, or add --download to fetch it."
        raise InputError(f"There is no {archive}, and no {kind} in {root}. {hint}") from error
    return [(np.asarray(part.data), np.asarray(part.targets)) for part in sets]
