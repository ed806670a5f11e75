"""A column of texts or images as features.

An embedder is a dataclass, stored as its fields, whose ``embed`` gives a vector for each row.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Rows
from flwr_vfl.data.features.layout import Column
from flwr_vfl.data.features.ranges import report
from flwr_vfl.data.options import ColumnKind, ReadOptions
from flwr_vfl.data.table import Table
from flwr_vfl.kinds.images import Backbone, Pixels, holds_images
from flwr_vfl.kinds.text import Ngrams, SentenceEncoder, holds_text

_FITTED_ROWS, _CHECKED_ROWS = 20_000, 500
_FAULTS = {"text": "has nothing that the texts of training had", "image": "is no readable image"}


def vector_kind(name: str, column: cells.Column) -> ColumnKind | None:
    """Return ``image`` or ``text`` if that is what the cells hold."""
    return "image" if holds_images(column) else "text" if holds_text(name, column) else None


@dataclass(frozen=True)
class VectorEncoder:
    """A column's vectors, centred, then a flag for a missing one if training had any.

    All components share one `scale`, so that distances between rows keep their meaning.
    """

    embedder: Ngrams | SentenceEncoder | Backbone | Pixels
    mean: tuple[float, ...]
    scale: float
    flags_missing: bool

    @classmethod
    def fit(
        cls, table: Table, rows: Rows, name: str, kind: ColumnKind, options: ReadOptions
    ) -> Self | None:
        """Fit to the training `rows` of the column `name`, unless they are all alike."""
        sample = table.sample(_FITTED_ROWS, rows)
        embedder: Ngrams | SentenceEncoder | Backbone | Pixels | None
        if kind == "text":
            named = options.text_encoder
            embedder = SentenceEncoder.open(named) if named else Ngrams.fit(sample.columns[name])
        else:
            named = options.image_encoder
            embedder = Backbone.open(named) if named else Pixels.fit(sample, name, is_alone=False)
        if embedder is None:
            return None
        vectors = embedder.embed(sample, name)
        known = vectors[~np.isnan(vectors[:, 0])]
        if not len(known) or not np.ptp(known, axis=0).any():
            return None
        blanks = cells.is_missing(cells.as_text(table.columns[name].take(rows)))
        has_gaps = bool(len(known) < len(vectors) or blanks.any())
        mean = known.mean(0, np.float64)
        return cls(embedder, tuple(mean.tolist()), float(np.sqrt(known.var(0).mean())), has_gaps)

    @property
    def kind(self) -> str:
        """``text`` or ``image``."""
        return self.embedder.kind

    @property
    def remark(self) -> str:
        """What the features are, for a listing."""
        return f"{len(self.mean):,} {self.embedder.features}"

    def place(self, name: str, start: int) -> Column:
        """Return the layout of the features, which begin at `start`."""
        flags = int(self.flags_missing)
        return Column(name, start, start + len(self.mean) + flags, flags=flags, is_vector=True)

    def encode(self, table: Table, name: str, out: NDArray[np.float32]) -> None:
        """Write the features of the column `name` into `out`, which starts as zeros."""
        vectors = self.embedder.embed(table, name)
        missing = np.isnan(vectors[:, 0])
        vectors -= np.array(self.mean, np.float32)
        vectors[missing] = 0
        np.divide(vectors, np.float32(self.scale), out=out[:, : len(self.mean)])
        if self.flags_missing:
            out[:, -1] = missing

    def check(self, table: Table, name: str) -> None:
        """Report the filled cells that give no vector, as after a change of script or folder."""
        sample = table.sample(_CHECKED_ROWS)
        filled = ~cells.is_missing(cells.as_text(sample.columns[name]))
        lost = np.isnan(self.embedder.embed(sample, name)[:, 0]) & filled
        report(sample, name, lost, filled, _FAULTS[self.kind])
        for note in sample.notes:
            table.note(note)
