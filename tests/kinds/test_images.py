import numpy as np
import pandas as pd
import pytest
from PIL import Image

from flwr_vfl import Party
from flwr_vfl.clients.dataset import Dataset
from flwr_vfl.errors import InputError
from flwr_vfl.protocol.refusals import RefusedError

RAMP = np.tile(np.linspace(0, 255, 24).astype(np.uint8), (16, 1))


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "scans").mkdir()
    rng = np.random.default_rng(0)
    for row in range(12):
        Image.fromarray(rng.integers(0, 256, (16, 24, 3), np.uint8)).save(folder / f"{row:03}.png")
    return folder


def test_one_picture_reads_alike_in_any_format_size_depth_and_orientation(folder, fit):
    ramp, turned = Image.fromarray(RAMP), Image.Exif()
    turned[0x0112] = 6
    (folder / "more").mkdir()
    for suffix in ("png", "JPG", "webp", "tif", "bmp", "gif"):
        ramp.save(folder / "more" / f"r-{suffix}.{suffix}")
    ramp.resize((300, 100)).convert("CMYK").save(folder / "r-large.jpg")
    ramp.rotate(90, expand=True).save(folder / "r-turned.jpg", exif=turned)
    Image.fromarray(RAMP.astype(np.uint16) * 257).save(folder / "r-deep.png")
    Image.fromarray(np.dstack([0 * RAMP, 255 - RAMP])).save(folder / "r-clear.png")
    (folder / "._000.png").write_bytes(b"\0")
    (folder / "Thumbs.db").write_bytes(b"\0")
    table, fitted = fit(folder)
    assert (len(table), table.notes, fitted.shape) == (22, [], (3, 16, 24))
    assert "007" in table.ids
    ramps = table.take(np.flatnonzero([id_.startswith("r-") for id_ in table.ids]))
    assert np.abs(fitted.restore_image(fitted.transform(ramps)) - RAMP / 255).max() < 0.04


def test_an_unreadable_image_is_named_and_its_row_is_missing(folder, read):
    (folder / "003.png").write_bytes((folder / "003.png").read_bytes()[:200])
    (folder / "004.png").write_text("no image")
    table = read(folder)
    assert len(table) == 10
    assert not {"003", "004"} & set(table.ids)
    assert "'003.png', '004.png'" in table.notes[0]


def test_a_column_of_paths_is_read_from_its_file_alone_or_beside_others(folder, fit):
    frame = pd.DataFrame({"id": [f"{row:03}" for row in range(13)]})
    frame["scan"], file = "scans/" + frame["id"] + ".png", folder.parent / "list.csv"
    frame.to_csv(file, index=False)
    (listed, first), (found, second) = fit(file), fit(folder)
    assert np.array_equal(first.transform(listed), second.transform(found))
    frame.assign(age=np.arange(13) / 7).to_csv(file, index=False)
    table, fitted = fit(file)
    scan, age = fitted.layout
    assert (scan.is_vector, age.name) == (True, "age")
    assert fitted.transform(table)[:, scan.stop - 1].tolist() == [0] * 12 + [1]


def test_a_changed_folder_is_noticed(folder):
    dataset = Dataset("clinic", Party(data=folder), "train")
    fingerprint, content = dataset.fingerprint(), dataset.content()
    assert len(dataset.table) == 12
    (folder / "000.png").touch()
    dataset.check_unchanged(fingerprint)
    Image.fromarray(RAMP).save(folder / "new.png")
    assert len(dataset.table) == 13
    assert dataset.content() != content
    with pytest.raises(RefusedError):
        dataset.check_unchanged(fingerprint)


def test_mistakes_and_limits(folder, read):
    Image.fromarray(np.zeros((40, 40), np.uint8)).save(folder / "000.jpg")
    with pytest.raises(InputError, match=r"'000.jpg', '000.png' have the same id"):
        read(folder)
    (folder / "000.png").unlink()
    with pytest.raises(InputError, match=r"'000.jpg' has more than 1,000 pixels.*'max_pixels'"):
        read(folder, max_pixels=1000)
    (folder / "huge.pgm").write_bytes(b"P5 90000 90000 255 ")
    with pytest.raises(InputError, match=r"'huge.pgm' has more than 64,000,000 pixels"):
        read(folder)
    (empty := folder / "empty").mkdir()
    with pytest.raises(InputError, match="a folder without images"):
        read(empty)
