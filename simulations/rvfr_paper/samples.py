"""Labelled rows, how they are cut among parties, and where CIFAR-10's come from."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from simulations.images import published_images

_CIFAR_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"


@dataclass(frozen=True)
class Samples:
    """Images ``[n, rows, columns, 3]`` or a table ``[n, columns]``, with each row's class name."""

    values: NDArray[Any]
    classes: NDArray[np.str_]

    def __getitem__(self, rows: NDArray[Any] | slice) -> Self:
        return type(self)(self.values[rows], self.classes[rows])

    @property
    def ids(self) -> NDArray[np.str_]:
        """Ids that sort as the rows lie."""
        return np.char.zfill(np.arange(len(self.classes)).astype(str), 6)

    def parties(self, sizes: tuple[int, ...]) -> dict[str, tuple[NDArray[np.str_], NDArray[Any]]]:
        """Return the data of the parties G1, G2 and so on: horizontal strips, or columns."""
        parts = np.split(self.values, np.cumsum(sizes)[:-1], axis=1)
        return {f"G{number}": (self.ids, part) for number, part in enumerate(parts, 1)}

    def triggered(self, paint: NDArray[np.bool_]) -> tuple[Self, NDArray[np.bool_]]:
        """Return the rows with the backdoor's trigger, and which of them carry it.

        Images get a white 4 by 6 corner where `paint` says. In NUS-WIDE, the last tag is the
        trigger, and no row is changed.
        """
        if self.values.ndim == 2:
            return self, self.values[:, -1] == 1
        values = self.values.copy()
        values[paint, -4:, -6:] = 255
        return replace(self, values=values), paint


def load_cifar(folder: Path, download: bool) -> tuple[Samples, Samples]:
    """Return the training and test images of ``cifar10.npz`` in `folder`, or else torchvision's."""
    parts = published_images(folder / "cifar10.npz", "CIFAR10", folder, download)
    names = np.array(_CIFAR_CLASSES.split())
    train, test = (Samples(images, names[numbers]) for images, numbers in parts)
    return train, test
