"""Explaining why two sides' ids do not match, where one user can see both files."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from flwr_vfl.data import cells
from flwr_vfl.data.ids import looks_rounded, normalize_id, spelling_difference
from flwr_vfl.data.names import looks_like_id, quote
from flwr_vfl.data.table import Table

# Below this share of the existing matches, a few look-alike ids are probably different rows.
_WORTH_SAYING = 0.01
_SAMPLE, _FEWEST_IDS = 200, 20
_MORE_MATCHES = 1.1
_LONG_NUMBER = re.compile(r"\d{7,}(\.0+)?|\d([.,]\d+)?[eE]\+?\d\d?")


def explain_mismatch(ours: Table, theirs: Table, source: str = "the labels") -> str | None:
    """Say why the ids of `ours` are not found in a party's table, or return None if unknown."""
    our_ids, their_ids = ours.ids.tolist(), theirs.ids.tolist()
    shared = set(our_ids).intersection(their_ids)
    unmatched = [text for text in our_ids if text not in shared]
    others = [text for text in their_ids if text not in shared]
    if not unmatched:
        return None

    def pairs(form: Callable[[str], str | None]) -> list[tuple[str, str]]:
        by_form = {key: text for text in others if (key := form(text)) is not None}
        forms = ((text, form(text)) for text in unmatched) if by_form else ()
        found = [(text, by_form[key]) for text, key in forms if key in by_form]
        return found if len(found) >= _WORTH_SAYING * len(shared) else []

    def sentence(found: list[tuple[str, str]], cause: str, fix: str) -> str:
        count = f"{len(found):,}{' more' if shared else ''} id{'s' if len(found) > 1 else ''}"
        return (
            f"{count} would match but for {cause}, such as {quote(found[0][0])} in {source} and "
            f"{quote(found[0][1])} at the party. {fix}"
        )

    if found := pairs(normalize_id):
        fix = "If these are the same rows, set normalize_ids = true (--normalize-ids)."
        return sentence(found, spelling_difference(*found[0]), fix)
    if rounded := next(filter(None, map(pairs, _roundings(unmatched, others))), None):
        fix = "A program read them as floating-point numbers. Export them again as text."
        return sentence(rounded, "rounding", fix)
    if _is_garbled(ours, unmatched, others) or _is_garbled(theirs, others, unmatched):
        example = next(text for text in (*others, *unmatched) if not text.isascii())
        return (
            f"One file is probably in another encoding than it was read in: it has ids such as "
            f"{quote(example)}. Save it as UTF-8, or name its encoding with the option 'encoding'."
        )
    return _other_column(theirs, our_ids, len(shared)) or _other_column(
        ours, their_ids, len(shared)
    )


def _roundings(*sides: Sequence[str]) -> Iterator[Callable[[str], str | None]]:
    """For each side whose ids look rounded, yield a function that rounds any id as far."""
    for sample in (ids[:_SAMPLE] for ids in sides):
        if sample and 2 * sum(map(looks_rounded, sample)) > len(sample):
            digits = max(len(re.sub(r"[.,]|[eE].*", "", text).strip("0")) for text in sample)
            yield functools.partial(_rounded, digits=min(max(digits, 1), 14))


def _rounded(text: str, digits: int) -> str | None:
    is_number = _LONG_NUMBER.fullmatch(text)
    return f"{float(text.replace(',', '.')):.{digits - 1}e}" if is_number else None


def _is_garbled(table: Table, own: Sequence[str], others: Sequence[str]) -> bool:
    """Whether the file's encoding was a guess, and its ids have letters that the others lack."""
    if not table.guessed_encoding:
        return False
    letters, other_letters = ({c for c in "".join(s) if not c.isascii()} for s in (own, others))
    return bool(other_letters) and len(letters - other_letters) > len(letters) / 2


def _other_column(table: Table, wanted: Sequence[str], matched: int) -> str | None:
    """Name a unique column of `table` that has more of the ids `wanted` than its id column."""
    forms = set(map(normalize_id, wanted))
    for name, column in table.columns.items():
        words = cells.as_text(column[:: 1 + len(column) // _SAMPLE]).to_pylist()
        found = len(set(map(normalize_id, words)) & forms) / len(words) * len(table)
        if found <= max(_MORE_MATCHES * matched, min(len(table), len(forms)) / 2):
            continue
        # Where ids count the rows, a few ages or amounts are among them too.
        is_chance = isinstance(column, np.ndarray) and found < max(_FEWEST_IDS, len(forms) / 2)
        if len(cells.distinct(column)[0]) == len(table) and (looks_like_id(name) or not is_chance):
            return (
                f"The column {quote(name)} of {table.name} holds the other side's ids. If it is "
                f'the one to match on, set id = "{name}" for that file.'
            )
    return None
