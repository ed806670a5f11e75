"""Pack payloads into Flower records, and unpack them without trusting the sender."""

import json
import time
import zlib
from typing import TypeVar

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, Metadata, RecordDict
from torch import Tensor

from flwr_vfl.protocol.encoding import Encoding, decode, encode
from flwr_vfl.protocol.messages import PROTOCOL_VERSION, Payload

P = TypeVar("P", bound=Payload)

_ENVELOPE, _ARRAYS = "vfl", "vfl.arrays"
_MAX_HEADER_CHARACTERS = 4096
_TTL_SECONDS = 12 * 3600


class ProtocolVersionError(ValueError):
    """The other side speaks another version. The envelope's form is the same in all of them."""

    def __init__(self, version: object, header: object) -> None:
        super().__init__(f"protocol version {version!r:.20}, not {PROTOCOL_VERSION}")
        self.header = header


def pack(payload: Payload, encoding: Encoding = "lossless") -> RecordDict:
    """Return the content of a message that carries `payload`."""
    fields = {name: value for name, value in vars(payload).items() if value is not None}
    arrays = {n: encode(v, encoding) for n, v in fields.items() if isinstance(v, Tensor)}
    header = json.dumps({n: v for n, v in fields.items() if n not in arrays})
    envelope = ConfigRecord(
        {"protocol": PROTOCOL_VERSION, "header": header, "checksum": _checksum(header, arrays)}
    )
    return RecordDict({_ENVELOPE: envelope, _ARRAYS: ArrayRecord(arrays)})


def unpack(kind: type[P], content: RecordDict) -> P:
    """Return the payload in `content`, or raise `ValueError` if it is not a whole, valid `kind`."""
    header, arrays = verify(content)
    if not set(arrays) <= set(kind.model_fields):
        raise ValueError("unexpected arrays")
    return kind.model_validate(parse_header(header) | {n: decode(a) for n, a in arrays.items()})


def verify(content: RecordDict) -> tuple[str, dict[str, Array]]:
    """Return the header and arrays of `content`, or raise `ValueError` if it was damaged."""
    envelope, arrays = content.get(_ENVELOPE), content.get(_ARRAYS)
    if not isinstance(envelope, ConfigRecord):
        raise ValueError("not a flwr_vfl message")
    header = envelope.get("header")
    if envelope.get("protocol") != PROTOCOL_VERSION:
        raise ProtocolVersionError(envelope.get("protocol"), header)
    if not isinstance(header, str) or len(header) > _MAX_HEADER_CHARACTERS:
        raise ValueError("no header of a usable size")
    named = dict(arrays.items()) if isinstance(arrays, ArrayRecord) else {}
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


def size_of(content: RecordDict) -> int:
    """Return the bytes of header and arrays in `content`, without Flower's own framing."""
    arrays = sum(len(a.data) for record in content.array_records.values() for a in record.values())
    return arrays + sum(len(str(r.get("header", ""))) for r in content.config_records.values())


def address(content: RecordDict, message_type: str, node_id: int) -> Message:
    """Return a message for a node, inside a Flower runtime or outside one."""
    try:
        return Message(content, node_id, message_type, ttl=_TTL_SECONDS)
    except RuntimeError:
        # Flower takes the sender from a private global that only its own runtimes set.
        metadata = Metadata(0, "", 1, node_id, "", "", time.time(), _TTL_SECONDS, message_type)
        return Message(content=content, metadata=metadata)  # type: ignore[call-overload,no-any-return]


def _checksum(header: str, arrays: dict[str, Array]) -> int:
    # It tells damage on the way, which is retried, from a lie, which is masked and reported.
    checksum = zlib.crc32(header.encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name}{array.dtype}{list(array.shape)}".encode(), checksum)
        checksum = zlib.crc32(array.data, checksum)
    return checksum
