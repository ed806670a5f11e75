"""One part of an audit, and the means to draw and render it."""

import base64
import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from flwr_vfl.evaluation import statistics
from flwr_vfl.log import logger

Level = Literal["good", "caution", "bad"]


_TEMPLATES = Environment(
    loader=PackageLoader("flwr_vfl.audit"), autoescape=True, undefined=StrictUndefined
)
_TEMPLATES.filters["figure"] = statistics.figure


@dataclass
class Verdict:
    """One finding in plain words, with what to do about it.

    One that only says what the audit could not tell has `is_risk` false.
    """

    level: Level
    text: str
    is_risk: bool = True

    @property
    def label(self) -> str:
        """The level as a reader sees it."""
        return {"good": "Fine", "caution": "Caution", "bad": "Risk"}[self.level]


@dataclass
class Section:
    """A part of the report. `findings` goes into ``audit.json`` under `name`.

    `summary` is a sentence or two for the conclusion.
    """

    name: str
    findings: dict[str, Any]
    html: Markup
    verdicts: list[Verdict] = field(default_factory=list)
    shows_private_rows: bool = False
    summary: str = ""


def render(template: str, **values: Any) -> Markup:
    """Fill in a template of ``templates/``. Every value that is not `Markup` is escaped."""
    return Markup(_TEMPLATES.get_template(template).render(**values))


def picture(figure: Figure) -> str:
    """Return `figure` as a ``data:`` address, so that the report is one file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, bbox_inches="tight")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def plain(text: str, longest: int = 24) -> str:
    """Return a user's text as a chart label: short, and never read as mathematics."""
    return (text if len(text) <= longest else f"{text[: longest - 1]}…").replace("$", r"\$")


@contextmanager
def unlogged() -> Iterator[None]:
    """Keep the progress and the warnings of a throwaway training from the user."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
