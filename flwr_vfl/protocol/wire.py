"""Pack payloads into Flower records, and unpack them without trusting the sender."""

from typing import TypeVar

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from torch import Tensor

from flwr_vfl.flower import create_message
from flwr_vfl.protocol.encoding import Encoding, decode, encode
from flwr_vfl.protocol.envelope import parse_header, seal, verify
from flwr_vfl.protocol.messages import Payload

P = TypeVar("P", bound=Payload)

_SHORTEST_TTL_SECONDS, _LONGEST_TTL_SECONDS = 12 * 3600, 1e9


def pack(payload: Payload, encoding: Encoding = "lossless") -> RecordDict:
    """Return the content of a message that carries `payload`."""
    fields = {name: value for name, value in vars(payload).items() if value is not None}
    arrays = {n: encode(v, encoding) for n, v in fields.items() if isinstance(v, Tensor)}
    return seal({n: v for n, v in fields.items() if n not in arrays}, arrays)


def unpack(kind: type[P], content: RecordDict) -> P:
    """Return the payload in `content`, or raise `ValueError` if it is not a whole, valid `kind`."""
    header, arrays = verify(content)
    if not set(arrays) <= set(kind.model_fields):
        raise ValueError("unexpected arrays")
    return kind.model_validate(parse_header(header) | {n: decode(a) for n, a in arrays.items()})


def size_of(content: RecordDict) -> int:
    """Return the bytes of header and arrays in `content`, without Flower's own framing."""
    # Flower's typed views of the records would be built anew for each call.
    records = content.values()
    arrays = sum(len(a.data) for r in records if isinstance(r, ArrayRecord) for a in r.values())
    headers = (r.get("header", "") for r in records if isinstance(r, ConfigRecord))
    return arrays + sum(len(str(header)) for header in headers)


def address(content: RecordDict, message_type: str, node_id: int, wait: float = 0) -> Message:
    """Return a message for a node, inside a Flower runtime or outside one.

    It lives at least as long as its sender may `wait` for the reply, in seconds.
    """
    ttl = min(_SHORTEST_TTL_SECONDS + wait, _LONGEST_TTL_SECONDS)
    return create_message(content, message_type, node_id, ttl)
