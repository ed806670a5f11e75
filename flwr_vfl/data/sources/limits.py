"""Refusing input that is larger than the options allow, before it fills the memory."""

import gzip
import zipfile
from dataclasses import dataclass
from pathlib import Path

from flwr_vfl.data.options import ReadOptions
from flwr_vfl.errors import InputError

_CHARACTERS_PER_CELL = 100


@dataclass(frozen=True)
class Limits:
    """The limits in `options`, applied to the source called `name`."""

    name: str
    options: ReadOptions

    def rows(self, count: int) -> None:
        """Refuse more than ``max_rows`` rows."""
        if count > self.options.max_rows:
            raise self._refusal(f"it has more than {self.options.max_rows:,} rows", "max_rows")

    def columns(self, count: int) -> None:
        """Refuse more than ``max_columns`` columns."""
        if count > self.options.max_columns:
            cause = f"it has more than {self.options.max_columns:,} columns"
            raise self._refusal(cause, "max_columns")

    def cell(self, length: int, place: str) -> None:
        """Refuse a cell, at `place`, of more than ``max_cell_length`` characters."""
        if length > self.options.max_cell_length:
            cause = f"a cell on {place} has more than {self.options.max_cell_length:,} characters"
            raise self._refusal(cause, "max_cell_length")

    def line(self, length: int) -> None:
        """Refuse a line that is longer than the limits on columns and on one cell explain."""
        longest = self.options.max_cell_length + self.options.max_columns * _CHARACTERS_PER_CELL
        if length > longest:
            raise self._refusal(f"a line has more than {longest:,} characters", "max_cell_length")

    def size(self, count: int) -> None:
        """Refuse more than ``max_megabytes`` of unpacked data, given in bytes."""
        if count > self.options.max_megabytes * 10**6:
            cause = f"it holds more than {self.options.max_megabytes:,} MB once unpacked"
            raise self._refusal(cause, "max_megabytes")

    def archive(self, path: Path) -> None:
        """Refuse a zip archive by its declared size, which `zipfile` never reads beyond."""
        with zipfile.ZipFile(path) as archive:
            self.size(sum(member.file_size for member in archive.infolist()))

    def gzipped(self, path: Path) -> None:
        """Refuse a gzip file by its unpacked size, which is measured without keeping its data."""
        with gzip.GzipFile(path) as stream:
            while stream.read(2**24):
                self.size(stream.tell())

    def _refusal(self, cause: str, key: str) -> InputError:
        return InputError(
            f"{self.name}: {cause}. If that is intended, raise the limit '{key}'.", key=key
        )
