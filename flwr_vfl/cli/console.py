"""What the commands print. Users' text is never read as markup."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


class _Progress(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._began = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        label = (
            "Warning:"
            if record.levelno > logging.INFO
            else f"{time.monotonic() - self._began:5.0f} s "
        )
        print(label, printable(record.getMessage()), file=sys.stderr, flush=True)


@contextmanager
def show_progress() -> Iterator[None]:
    """Print the library's progress on standard error, with the time since the start."""
    logger, handler = logging.getLogger("flwr.vfl"), _Progress()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def printable(text: str) -> str:
    """Return `text` without the control characters that a terminal would act on."""
    return "".join(c if c.isprintable() else " " for c in text)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """Print a table whose first `left` columns are words, and the rest figures."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(Text(header), justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else 120).print(table)


def print_notes(notes: Iterable[str]) -> None:
    """Print each note on a line of its own."""
    for note in notes:
        print(f"Note: {printable(note)}")
