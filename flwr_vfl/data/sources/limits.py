"""Refusing input that is larger than the options allow, before it fills the memory."""

import gzip
import zipfile
from dataclasses import dataclass
from pathlib import Path

from flwr_vfl.data.options import ReadOptions
from flwr_vfl.errors import InputError


@dataclass(frozen=True)
class Limits:
    """The limits in `options`, applied to the source called `name`."""

    name: str
    options: ReadOptions

    def rows(self, count: int) -> None:
        """Refuse more than ``max_rows`` rows."""
        self._check(count, "max_rows", "it has more than {} rows")

    def columns(self, count: int) -> None:
        """Refuse more than ``max_columns`` columns."""
        self._check(count, "max_columns", "it has more than {} columns")

    def cell(self, length: int, place: str) -> None:
        """Refuse a cell, at `place`, of more than ``max_cell_length`` characters."""
        self._check(length, "max_cell_length", f"a cell on {place} has more than {{}} characters")

    def line(self, length: int) -> None:
        """Refuse a line that is longer than one long cell and 100 characters for each column."""
        excess = length - 100 * self.options.max_columns
        self._check(excess, "max_cell_length", "a line has more than {} characters")

    def size(self, count: int) -> None:
        """Refuse more than ``max_megabytes`` of unpacked data, given in bytes."""
        self._check(count / 10**6, "max_megabytes", "it holds more than {} MB once unpacked")

    def pixels(self, count: float, image: str) -> None:
        """Refuse an `image` of more than ``max_pixels`` pixels."""
        self._check(count, "max_pixels", f"the image {image!r} has more than {{}} pixels")

    def archive(self, path: Path) -> None:
        """Refuse a zip archive by its declared size, which `zipfile` never reads beyond."""
        with zipfile.ZipFile(path) as archive:
            self.size(sum(member.file_size for member in archive.infolist()))

    def gzipped(self, path: Path) -> None:
        """Refuse a gzip file by its unpacked size, which is measured without keeping its data."""
        with gzip.GzipFile(path) as stream:
            while stream.read(2**24):
                self.size(stream.tell())

    def _check(self, count: float, key: str, cause: str) -> None:
        if count > (limit := getattr(self.options, key)):
            fix = f"If that is intended, raise the limit '{key}'."
            raise InputError(f"{self.name}: {cause.replace('{}', f'{limit:,}')}. {fix}", key=key)
