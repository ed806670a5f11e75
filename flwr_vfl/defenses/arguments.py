"""Check a defence's arguments when it is constructed, with the errors that settings give."""

import functools
from dataclasses import asdict, dataclass, fields
from typing import Annotated, Any, TypeVar, dataclass_transform

from pydantic import Field, create_model

from flwr_vfl.settings import Settings

T = TypeVar("T")

Liars = Annotated[int, Field(ge=0, le=4)]


@dataclass_transform(eq_default=False)
def checked(cls: type[T]) -> type[T]:
    """Make `cls` a dataclass whose constructor validates its fields against their annotations."""
    made: Any = dataclass(eq=False)(cls)
    annotations: dict[str, Any] = {field.name: (field.type, ...) for field in fields(made)}
    schema, construct = create_model(cls.__name__, __base__=Settings, **annotations), made.__init__

    @functools.wraps(construct)
    def construct_and_check(self: Any, *arguments: Any, **keywords: Any) -> None:
        construct(self, *arguments, **keywords)
        vars(self).update(schema(**asdict(self)))

    made.__init__ = construct_and_check
    return cls
