"""The outside of every message: a protocol version, a JSON header, arrays and a checksum.

It needs no torch, so a node can say who it is before it pays for that import.
"""

import json
import zlib
from collections.abc import Mapping

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

PROTOCOL_VERSION = 2

HELLO = "query.vfl_hello"
MATCH = "query.vfl_match"
START = "train.vfl_start"
STEP = "train.vfl_step"
FINISH = "evaluate.vfl_finish"
LOOKUP = "evaluate.vfl_lookup"
POLL = "query.vfl_poll"

_ENVELOPE, _ARRAYS = "vfl", "vfl.arrays"
_MAX_HEADER_CHARACTERS = 4096
_LAYOUTS, _DATA, _MAX_COMPACT_BYTES = "layouts", "data", 2**16


class ProtocolVersionError(ValueError):
    """The other side speaks another version. The envelope's form is the same in all of them."""

    def __init__(self, version: int, header: object) -> None:
        older = "It" if version < PROTOCOL_VERSION else "This side"
        spoken = f"protocol version {version!r:.20}, not {PROTOCOL_VERSION}"
        super().__init__(f"{spoken}. {older} must upgrade flwr_vfl")
        self.header = header


def seal(fields: Mapping[str, object], arrays: dict[str, Array]) -> RecordDict:
    """Return the content of a message with these JSON fields and arrays."""
    header = json.dumps(fields)
    envelope = ConfigRecord(
        {"protocol": PROTOCOL_VERSION, "header": header, "checksum": _checksum(header, arrays)}
    )
    return RecordDict({_ENVELOPE: envelope, _ARRAYS: ArrayRecord(arrays)})


def compact(content: RecordDict) -> RecordDict:
    """Move small arrays into the envelope.

    Flower sends each record, array and array's data in a request of its own, over four hops. For a
    small message that is most of its time.
    """
    arrays = dict(content.array_records[_ARRAYS].items())
    if sum(len(array.data) for array in arrays.values()) <= _MAX_COMPACT_BYTES:
        layouts = {name: [a.dtype, list(a.shape), a.stype] for name, a in arrays.items()}
        envelope = content.config_records[_ENVELOPE]
        envelope[_LAYOUTS], envelope[_DATA] = json.dumps(layouts), [a.data for a in arrays.values()]
        del content[_ARRAYS]
    return content


def verify(content: RecordDict) -> tuple[str, dict[str, Array]]:
    """Return the header and arrays of `content`, or raise `ValueError` if it was damaged."""
    envelope, arrays = content.get(_ENVELOPE), content.get(_ARRAYS)
    if not isinstance(envelope, ConfigRecord):
        raise ValueError("not a flwr_vfl message")
    header, version = envelope.get("header"), envelope.get("protocol")
    # Only a number is ever quoted back, because the text would be the sender's.
    if type(version) is not int:
        raise ValueError("no protocol version")
    if version != PROTOCOL_VERSION:
        raise ProtocolVersionError(version, header)
    if not isinstance(header, str) or len(header) > _MAX_HEADER_CHARACTERS:
        raise ValueError("no header of a usable size")
    named = dict(arrays.items()) if isinstance(arrays, ArrayRecord) else _compacted(envelope)
    if envelope.get("checksum") != _checksum(header, named):
        raise ValueError("wrong checksum")
    return header, named


def parse_header(header: object) -> dict[str, object]:
    """Return the fields of a header, or raise `ValueError`."""
    try:
        fields = json.loads(header) if isinstance(header, str) else None
    except RecursionError:
        fields = None
    if not isinstance(fields, dict):
        raise ValueError("the header is not a JSON object")
    return fields


def _compacted(envelope: ConfigRecord) -> dict[str, Array]:
    layouts, data = envelope.get(_LAYOUTS, "{}"), envelope.get(_DATA, [])
    parts = [part for part in data if isinstance(part, bytes)] if isinstance(data, list) else []
    if len(str(layouts)) > _MAX_HEADER_CHARACTERS or sum(map(len, parts)) > _MAX_COMPACT_BYTES:
        raise ValueError("too much in the envelope")
    arrays = {}
    for (name, layout), part in zip(parse_header(layouts).items(), parts, strict=True):
        match layout:
            case [str(dtype), list(shape), str(stype)] if all(type(n) is int for n in shape):
                arrays[name] = Array(dtype=dtype, shape=tuple(shape), stype=stype, data=part)
            case _:
                raise ValueError("an array has no layout")
    return arrays


def _checksum(header: str, arrays: dict[str, Array]) -> int:
    # It tells damage on the way, which is retried, from a lie, which is masked and reported.
    checksum = zlib.crc32(header.encode())
    for name, array in sorted(arrays.items()):
        layout = f"{name}{array.stype}{array.dtype}{list(array.shape)}"
        checksum = zlib.crc32(array.data, zlib.crc32(layout.encode(), checksum))
    return checksum
