"""Images in a folder or a column of paths, as pixels of one size or as a backbone's output."""

import contextlib
import hashlib
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from flwr_vfl.data import cells
from flwr_vfl.data.features.ranges import report
from flwr_vfl.data.names import Names, listing
from flwr_vfl.data.options import LabelOptions, ReadOptions
from flwr_vfl.data.sources.limits import Limits
from flwr_vfl.data.sources.sheet import Sheet, build_table
from flwr_vfl.data.table import Table
from flwr_vfl.errors import InputError
from flwr_vfl.kinds.pretrained import Network, Pretrained
from flwr_vfl.store.sources import files_in

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM")
_SUFFIXES = tuple(f".{s}" for s in "jpg jpeg png webp tif tiff bmp gif ppm pgm".split())  # noqa: SIM905
# The most pixels that an image keeps: as a party's only data, and beside other columns.
_PIXELS_ALONE, _PIXELS_BESIDE = 64 * 64, 16 * 16
_SAMPLE = 200


def read_folder(folder: Path, options: ReadOptions, name: str) -> Table:
    """Return a table with the path of each image in `folder`, whose id is its file's name."""
    files: dict[str, Path] = {}
    for file in (file for file in files_in(folder) if file.suffix.lower() in _SUFFIXES):
        if (other := files.setdefault(file.stem, file)) != file:
            both = listing([str(path.relative_to(folder)) for path in (other, file)])
            raise InputError(f"{name}: {both} have the same id. Keep one image for each id.")
    if not files:
        raise InputError(
            f"{name}: it is a folder without images ({', '.join(_SUFFIXES)}). Name a file, or a "
            "folder of images that are named by id."
        )
    Limits(name, options).rows(len(files))
    paths = [str(file.absolute()) for file in files.values()]
    try:
        columns = [pa.array(text, pa.large_string()) for text in (list(files), paths)]
    except UnicodeError:
        raise InputError(f"{name}: a file's name is not valid Unicode. Rename it.") from None
    sheet = Sheet(name, ["id", "image"], columns, np.arange(1, len(files) + 1), "file")
    return build_table(sheet, options.model_copy(update={"id": "id", "rename": {}}))


def holds_images(column: cells.Column) -> bool:
    """Tell whether the cells are full paths of images, as `find_images` leaves them."""
    return any(Path(path).is_absolute() and _is_file(Path(path)) for path in _image_names(column))


def find_images(table: Table, folder: Path) -> Table:
    """Return `table` with full paths, seen from `folder`, in its columns of images.

    A party that has nothing but an image for each row lacks the rows of the unreadable ones.
    """
    options, names = table.options, Names(table.columns, table.name)
    kinds = {names.find(name): kind for name, kind in options.columns.items()}
    used = [name for name in table.columns if kinds.get(name) != "ignore"]
    for name in used:
        some = [] if name in kinds else _image_names(table.columns[name])
        if kinds.get(name) != "image" and not any(_is_file(folder / path) for path in some):
            if some:
                table.note(
                    f"Column '{name}' names images, and none is found from {folder.absolute()}."
                )
            continue
        paths = [path and str((folder / path).absolute()) for path in _paths(table.columns[name])]
        table.columns[name] = pa.array(paths, pa.large_string())
        readable = _readable(paths, Limits(table.name, options))
        bad = [Path(path).name for path, ok in zip(paths, readable, strict=True) if path and not ok]
        if bad:
            table.note(
                f"{len(bad):,} image(s) cannot be read, and count as missing: {listing(bad, 20)}."
            )
        if len(used) == 1 and not isinstance(options, LabelOptions):
            if not any(readable):
                raise InputError(
                    f"{table.name}: no image can be read ({listing(bad)}). Check the files."
                )
            return table.take(np.flatnonzero(readable))
    return table


@dataclass(frozen=True)
class Pixels:
    """The images of `column`, stretched to one `shape` ``[channels, height, width]``."""

    column: str
    shape: tuple[int, int, int]
    kind: ClassVar[str] = "image"
    features: ClassVar[str] = "pixel values"

    @classmethod
    def fit(cls, table: Table, name: str, *, is_alone: bool) -> Self | None:
        """Take the images' median size, shrunk to fit, and one channel if all are grey."""
        sizes, limits = [], Limits(table.name, table.options)
        paths = _paths(table.sample(_SAMPLE).columns[name])
        for path in paths:
            with _opened(path, limits) as image:
                if image is not None:
                    is_turned = image.getexif().get(0x0112, 1) > 4  # EXIF's orientation.
                    sizes.append(image.size if is_turned else image.size[::-1])
        if not sizes:
            return None
        size = np.median(sizes, axis=0)
        size *= min(1, math.sqrt((_PIXELS_ALONE if is_alone else _PIXELS_BESIDE) / size.prod()))
        height, width = (max(1, round(side)) for side in size)
        images = (_read((height, width), path) for path in paths)
        has_colour = any(image is not None and np.ptp(image, axis=0).any() for image in images)
        return cls(name, (3 if has_colour else 1, height, width))

    def plain(self, table: Table) -> Table:
        """Return a table whose array has the images."""
        names = Names(table.columns, table.name)
        # A folder and a lone column of paths stand in for each other.
        name = (
            table.column_names[0]
            if len(table.columns) == 1
            else names.require(self.column, "column of images")
        )
        images = self._images(table, name, np.float16)
        lost, filled = np.isnan(images[:, 0, 0, 0]), np.array(_paths(table.columns[name])) != ""
        report(table, name, lost & filled, filled, "is no readable image")
        return replace(table, columns={}, array=images)

    def options(self, plain: Table) -> ReadOptions:
        """Return how to read the array of `plain`."""
        return ReadOptions()

    def describe(self, plain: list[tuple[str, str, str]]) -> list[tuple[str, str, str]]:
        """Return the array's line under the column's name."""
        return [(self.column, *plain[0][1:])]

    def check(self, table: Table) -> None:
        """Refuse a table of which no image can be read."""
        self.plain(table.sample(_SAMPLE))

    def embed(self, table: Table, name: str) -> NDArray[np.float32]:
        """Return ``[rows, pixel values]``, with NaN for a missing image."""
        return self._images(table, name, np.float32).reshape(len(table), math.prod(self.shape))

    def _images(self, table: Table, name: str, dtype: type[np.floating]) -> NDArray[Any]:
        out = np.full((len(table), *self.shape), np.nan, dtype)

        def fill(row: int, path: str) -> None:
            if (image := _read(self.shape[1:], path)) is not None:
                out[row] = image if self.shape[0] == 3 else image.mean(0)

        with ThreadPoolExecutor() as pool:
            list(pool.map(fill, range(len(table)), _paths(table.columns[name])))
        return out


@dataclass(frozen=True)
class Backbone(Pretrained):
    """A model that timm can load, without its classifier, on images stretched to its own size."""

    kind: Literal["image"] = "image"

    def embed(self, table: Table, name: str) -> NDArray[np.float32]:
        """Return ``[rows, width]``, with NaN for a missing image."""
        paths = _paths(table.columns[name])
        keys = [_content(Path(path)) for path in paths]
        return self.outputs(table.options.image_encoder, table, paths, keys)

    @staticmethod
    def load(name: str) -> Network:
        """Return the model of this name on the Hugging Face hub, or in this folder."""
        import timm
        import torch

        place = "local-dir" if Path(name).is_dir() else "hf-hub"
        model: Any = timm.create_model(f"{place}:{name}", pretrained=True, num_classes=0).eval()
        config = [model.pretrained_cfg[key] for key in ("input_size", "mean", "std")]
        channels, *size = config[0]
        mean, deviation = np.reshape(config[1:], (2, -1, 1, 1))

        def run(paths: list[str]) -> NDArray[np.float32]:
            with ThreadPoolExecutor() as pool:
                images = list(pool.map(partial(_read, size, brighten=True), paths))
            batch = np.stack([np.zeros((3, *size)) if own is None else own for own in images])
            batch = ((batch if channels == 3 else batch.mean(1, keepdims=True)) - mean) / deviation
            inputs = torch.from_numpy(batch).to(next(model.parameters()))
            vectors: NDArray[np.float32] = model(inputs).detach().float().cpu().numpy()
            vectors[[own is None for own in images]] = np.nan
            return vectors

        return Network(model, run, run([""]).shape[1], repr([list(own) for own in config]))


def _paths(column: cells.Column) -> list[str]:
    text = cells.as_text(column)
    pairs = zip(text.to_pylist(), cells.is_missing(text), strict=True)
    return ["" if is_missing else path.strip() for path, is_missing in pairs]


def _image_names(column: cells.Column) -> list[str]:
    """Return a sample of the cells that end like an image's name, if most do."""
    if isinstance(column, np.ndarray):
        return []
    paths = _paths(cells.sample(column[:: 1 + len(column) // (10 * _SAMPLE)]))
    named = [path for path in paths if path.lower().endswith(_SUFFIXES)]
    return named if len(named) > len(paths) / 2 else []


def _readable(paths: list[str], limits: Limits) -> list[bool]:
    for path in paths:
        with _opened(path, limits):  # All headers come first, so that a refusal comes soon.
            pass
    with ThreadPoolExecutor() as pool:
        return [image is not None for image in pool.map(partial(_read, (1, 1)), paths)]


def _is_file(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return path.is_file()
    return False


def _content(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
    return None


@contextlib.contextmanager
def _opened(path: str, limits: Limits) -> Iterator["Image | None"]:
    """Yield the image with only its header read, or None. Refuse one of too many pixels."""
    from PIL import Image

    try:
        image = Image.open(path, formats=_FORMATS) if _is_file(Path(path)) else None
    except Image.DecompressionBombError:
        limits.pixels(math.inf, Path(path).name)
        raise
    except (OSError, ValueError, SyntaxError):
        image = None
    with image or contextlib.nullcontext():
        limits.pixels(math.prod(image.size) if image else 0, Path(path).name)
        yield image


def _read(size: Any, path: str, brighten: bool = False) -> NDArray[np.float32] | None:
    """Return ``[3, *size]`` from 0 to 1, upright and on white, or None if it cannot be read.

    A 16-bit scan often uses only its lowest bits. To `brighten` it makes its brightest pixel 1.
    """
    from PIL import Image, ImageOps

    if not _is_file(Path(path)):
        return None
    try:
        with Image.open(path, formats=_FORMATS) as file:
            file.draft(None, (2 * max(size),) * 2)
            image = ImageOps.exif_transpose(file)
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError):
        return None
    if image.mode.startswith(("I", "F")):
        deep = np.asarray(image.convert("F").resize(size[::-1], Image.Resampling.BILINEAR))
        white = max(deep.max(), 1e-30) if brighten else 1 if image.mode == "F" else 65535
        return np.stack([deep / white] * 3)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB").resize(size[::-1], Image.Resampling.BILINEAR)
    return np.asarray(image, np.float32).transpose(2, 0, 1) / np.float32(255)
