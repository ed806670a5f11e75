"""The schedules, which decide how much training one exchange carries.

To add one, write a file that ends in a `Schedule`, and list it here.
"""

from typing import Annotated, TypeVar, cast

from flwr.app import RecordDict
from pydantic import AfterValidator

from flwr_vfl.protocol.envelope import parse_header, verify
from flwr_vfl.protocol.messages import Request, Start, Step
from flwr_vfl.protocol.wire import unpack
from flwr_vfl.schedules import batch, epoch, one_shot
from flwr_vfl.settings import suggest

R = TypeVar("R", bound=Request)

SCHEDULES = {"epoch": epoch.SCHEDULE, "batch": batch.SCHEDULE, "one-shot": one_shot.SCHEDULE}


def _known(name: str) -> str:
    if name not in SCHEDULES:
        raise ValueError(suggest(name, list(SCHEDULES)).removesuffix("."))
    return name


ScheduleName = Annotated[str, AfterValidator(_known)]


def unpack_request(kind: type[R], content: RecordDict) -> R:
    """Return a request as `unpack` does. A ``Start`` or ``Step`` has its schedule's own class."""
    if kind in (Start, Step):
        schedule = SCHEDULES[_known(str(parse_header(verify(content)[0]).get("schedule"))[:64])]
        kind = cast(type[R], schedule.start if kind is Start else schedule.step)
    return unpack(kind, content)
