"""The label holder's name for a model, in a record of its own, which protocol 1 ignores."""

import re

from flwr.app import ConfigRecord, RecordDict

from flwr_vfl.protocol.messages import NAME_PATTERN

# Where a party keeps the name, in the model's folder. It is only ever shown, and names no path.
NAME_FILE = "name.json"

_RECORD = "vfl.model"


def attach_name(content: RecordDict, name: str) -> None:
    """Add the model's `name` to a message's `content`."""
    content[_RECORD] = ConfigRecord({"name": name})


def name_in(content: RecordDict) -> str | None:
    """Return the name that came with `content`, if it is one that a model can have."""
    record = content.get(_RECORD)
    name = record.get("name") if isinstance(record, ConfigRecord) else None
    return name if isinstance(name, str) and re.fullmatch(NAME_PATTERN, name) else None
