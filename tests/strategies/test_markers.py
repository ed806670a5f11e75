"""Nothing of a party's file crosses the wire or reaches the label holder's disk."""

import hashlib
import struct

import pytest
from flwr.common.serde import message_to_proto

from flwr_vfl import predict_on_grid
from flwr_vfl.errors import PartyError
from flwr_vfl.simulation.job import strategy_of
from tests.federations import grid_of, make_job, record, tables, write

NUMBER = 31415.926
PARTYS = ["marked-column", "marked-category", "marked-partys-id", "marked-file", "31415.9"]
HOLDERS = "marked-holders-id"


def marked(folder, matching):
    keys = tables(80, ("a", "b"))
    frame, labels = keys["parties"]["b"], keys["labels"]
    frame["marked-column"] = ["marked-category", "other"] * 40
    frame.loc[::3, "x0"] = NUMBER
    frame.loc[0, "id"], labels.loc[0, "id"] = "marked-partys-id", HOLDERS
    keys = write(keys, folder)
    keys["parties"]["b"] = keys["parties"]["b"].rename(folder / "marked-file.csv")
    return make_job(keys, folder / "out", matching=matching, wire="lossless"), labels[["id"]]


def traces(marker):
    text = marker.encode()
    digests = [hashlib.new(name, text).digest()[:16] for name in ("sha256", "sha512")]
    return [text, text.hex().encode(), marker.encode("utf-16-le"), *digests]


def found_in(blob):
    found = {m for m in [*PARTYS, HOLDERS] if any(trace in blob for trace in traces(m))}
    return found | {NUMBER for code in ("<f", "<d") if struct.pack(code, NUMBER) in blob}


def sent(messages):
    return b"".join(message_to_proto(message).SerializeToString() for message in messages)


def stored(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("matching", ["private", "plain"])
@pytest.mark.slow
def test_no_marker_leaves_its_side(tmp_path, quick, caplog, matching):
    job, rows = marked(tmp_path, matching)
    grid, server = grid_of(job, resident=False), job.out / "server"
    crossed, disk = record(grid), []
    strategy_of(job).start(grid, num_rounds=2, evaluate_fn=lambda *_: disk.append(stored(server)))
    frame = predict_on_grid(grid, store=server, rows=rows, matching=matching)
    # Matching in the clear shows that the search finds what is there.
    assert found_in(sent(crossed)) == ({HOLDERS} if matching == "plain" else set())
    assert found_in(b"".join(disk) + (frame.to_csv() + caplog.text).encode()) == {HOLDERS}
    in_store = found_in(stored(job.out / "parties" / "b"))
    assert "marked-column" in in_store
    assert HOLDERS not in in_store


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text + "marked-partys-id,1,2,3,4,other\n",
        lambda text: text.replace("id,", "marked-id-column,", 1),
        lambda text: text.replace("x1", "marked-column", 1),
    ],
    ids=["an id twice", "no id column", "a column twice"],
)
def test_an_error_about_the_file_keeps_its_markers_at_home(tmp_path, caplog, spoil):
    job, _ = marked(tmp_path, "private")
    file, grid = job.parties["b"].data, grid_of(job)
    file.write_text(spoil(file.read_text()))
    crossed = record(grid)
    with pytest.raises(PartyError, match="party 'b' refused") as caught:
        strategy_of(job).start(grid, num_rounds=1)
    shown = (str(caught.value) + caplog.text).encode()
    assert not found_in(sent(crossed) + stored(job.out / "server") + shown)
    assert len(found_in((job.out / "parties" / "b" / "party.log").read_bytes())) > 1
