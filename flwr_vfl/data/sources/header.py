"""Finding the header among a file's first rows, below any titles and comments."""

from collections import Counter
from collections.abc import Sequence

from flwr_vfl.data.names import fold
from flwr_vfl.data.options import ReadOptions

SEARCHED_ROWS = 200


def filled_width(cells: Sequence[str]) -> int:
    """Count the cells up to the last one that is not blank."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def find_header(rows: Sequence[Sequence[str]], options: ReadOptions) -> tuple[int, bool] | None:
    """Return the header's position and whether it names the id, or None if all rows are blank.

    The header is the row that names the id. Without one, it is the first row about as full as
    the rest, so that a message can list the columns.
    """
    widths = [filled_width(row) for row in rows]
    if not any(widths):
        return None
    wanted = {fold(name) for name in options.id_columns} - {""}
    lengths = {len(name) for name in wanted}
    naming = [
        position
        for position, row in enumerate(rows)
        # Folding every cell of a wide file is slow, and a cell of digits is no header.
        if wanted
        and wanted <= {fold(c) for c in row if len(c) >= min(lengths) and _has_name(c, wanted)}
        and not (position and _are_alike_data(rows[position - 1], row))
    ]
    usual = Counter(width for width in widths if width).most_common(1)[0][0]
    plausible = next(
        position
        for position, row in enumerate(rows)
        if widths[position] >= usual - 1
        and (sum(bool(cell.strip()) for cell in row) > 1 or widths[position] == usual)
    )
    if not naming:
        return plausible, False
    # A title such as "ID: 12" may name the id too, but is narrower than the header.
    return max(naming, key=lambda position: min(widths[position], usual)), True


def _has_name(cell: str, wanted: set[str]) -> bool:
    return cell in wanted or bool(cell.strip("0123456789.,+- "))


def _are_alike_data(above: Sequence[str], row: Sequence[str]) -> bool:
    """Tell whether both have numbers in the same places. Data may hold a state called "ID"."""
    numbers = [
        [bool(c.strip()) and not _has_name(c, set()) for c in cells] for cells in (above, row)
    ]
    return any(numbers[1]) and numbers[0] == numbers[1]
