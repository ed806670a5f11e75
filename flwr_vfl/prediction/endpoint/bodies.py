"""The JSON that the endpoint takes and gives. Its OpenAPI description is made from these."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError

MAX_PREFETCH_IDS = 100_000

Cell = str | bool | int | FiniteFloat | None
Body = TypeVar("Body", bound=BaseModel)


class RequestError(Exception):
    """A request that gets this HTTP status. The text goes to its sender, and never to the log."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class PredictRequest(BaseModel):
    """The rows to score. Each has the id and the label holder's own columns, null if unknown."""

    model_config = ConfigDict(extra="forbid", strict=True)

    rows: Annotated[list[dict[str, Cell]], Field(min_length=1, fail_fast=True)]
    certify: bool | None = None
    explain: bool | None = None


class PrefetchRequest(BaseModel):
    """The ids to cache. An id of several columns is a list."""

    model_config = ConfigDict(extra="forbid", strict=True)

    ids: Annotated[
        list[str | int | list[str | int]],
        Field(min_length=1, max_length=MAX_PREFETCH_IDS, fail_fast=True),
    ]


class Prediction(BaseModel):
    """One row's answer. The model and the request may add columns, as in a predictions file."""

    model_config = ConfigDict(extra="allow")

    id: str
    prediction: str | float | None = Field(description="Null if too little is known of the row.")
    probability: float | None
    missing: str = Field(description="The parties that gave no row, joined by |.")
    suspects: str = Field(description="The parties whose row looks false, joined by |.")
    failed: str = Field(description="Those of the missing parties that gave no answer at all.")


class PredictReply(BaseModel):
    """One prediction for each row, in order."""

    model: str = Field(description="The name of the model that answered.")
    model_id: str = Field(description="Its id, which no other model has.")
    predictions: list[Prediction]
    notes: list[str] = Field(default=[], description="Warnings about the rows, if there are any.")


class PrefetchReply(BaseModel):
    """Which parties did not answer for all of the ids."""

    missing: list[str]


class Problem(BaseModel):
    """Why a request was refused."""

    detail: str
    failed: list[str] = Field(default=[], description="The parties that failed, if that is why.")


def parse(kind: type[Body], body: bytes) -> Body:
    """Return the request in `body`, or raise a `RequestError` that says what is wrong."""
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
    if problem["type"] == "json_invalid":
        raise RequestError(400, f"{problem['msg']}.")
    place, why = problem["loc"], problem["msg"]
    if kind is PredictRequest and len(place) > 2:
        place, why = place[:3], "A cell should be text, a finite number, true, false or null"
    where = ".".join(map(str, place[:3] if kind is PredictRequest else place[:2])) or "The body"
    status = 413 if problem["type"] == "too_long" else 422
    raise RequestError(status, f"{where:.200}: {why}.")


def check_rows(rows: list[dict[str, Any]], most: int) -> None:
    """Refuse too many rows, and rows that differ in their columns."""
    if len(rows) > most:
        raise RequestError(
            413, f"There are {len(rows):,} rows, and max_request_rows is {most:,}. Send fewer."
        )
    columns = set().union(*rows)
    for number, row in enumerate(rows):
        if len(row) < len(columns):
            raise RequestError(
                422,
                f"rows.{number} lacks the column {min(columns - row.keys())!r:.80}, which another "
                "row has. Send null where there is no value.",
            )
