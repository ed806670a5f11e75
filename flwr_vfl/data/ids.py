"""Ids as text: keys that span columns, normalising, and explaining why two lists do not match."""

import re
from collections.abc import Callable, Iterable

from flwr_vfl.data.names import quote

_KEY_PART = re.compile(r"(?:\\.|[^|\\])+\\?")
# In the order they are applied.
_STEPS: dict[str, Callable[[str], str]] = {
    "padding": str.strip,
    "letter case": str.casefold,
    "a trailing '.0'": lambda text: re.sub(r"(?<=\d)\.0+$", "", text) if "." in text else text,
    "leading zeros": lambda text: text.lstrip("0") or text[:1],
}
# Below this share of the existing matches, a few look-alike ids are probably different rows.
_WORTH_SAYING = 0.01


def join_key(parts: Iterable[str]) -> str:
    """Join the cells of a composite key with ``|``, escaped so that no two keys collide."""
    return "|".join(part.replace("\\", "\\\\").replace("|", "\\|") for part in parts)


def normalize_id(text: str) -> str:
    """Drop padding, letter case, a trailing ``.0`` and leading zeros from each part of an id."""
    if "." not in text and "|" not in text:  # The same steps, at a fraction of the cost.
        text = text.strip().casefold()
        return text.lstrip("0") or text[:1]
    return _apply(text, _STEPS.values())


def explain_mismatch(
    label_ids: Iterable[str], party_ids: Iterable[str], source: str = "the labels"
) -> str | None:
    """Say how the two sides spell the same ids differently, or return None if they do not."""
    label_ids, party_ids = list(label_ids), list(party_ids)
    labels, party = set(label_ids), set(party_ids)
    unmatched = labels - party
    others = party - labels if unmatched else set()
    if not others:
        return None
    # Lists in the order of memory are several times faster to walk than large sets.
    theirs_by_form = {normalize_id(text): text for text in party_ids if text in others}
    near = [
        text for text in label_ids if text in unmatched and normalize_id(text) in theirs_by_form
    ]
    matched = len(labels) - len(unmatched)
    if not near or len(near) < _WORTH_SAYING * matched:
        return None
    ours, theirs = near[0], theirs_by_form[normalize_id(near[0])]
    count = f"{len(near):,}{' more' if matched else ''} id{'s' if len(near) > 1 else ''}"
    return (
        f"{count} would match but for {_difference(ours, theirs)}, such as {quote(ours)} in "
        f"{source} and {quote(theirs)} at the party. If these are the same rows, set "
        "normalize_ids = true (--normalize-ids)."
    )


def _apply(text: str, steps: Iterable[Callable[[str], str]]) -> str:
    if "|" in text:
        for step in steps:
            text = "|".join(step(part) for part in _KEY_PART.findall(text))
        return text
    for step in steps:
        text = step(text)
    return text


def _difference(first: str, second: str) -> str:
    """Name the steps without which the two ids would still differ."""
    needed = []
    for name in _STEPS:
        rest = [step for other, step in _STEPS.items() if other != name]
        if _apply(first, rest) != _apply(second, rest):
            needed.append(name)
    return " and ".join(needed) or "their spelling"
