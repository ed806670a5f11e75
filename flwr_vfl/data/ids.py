"""Ids as text: keys that span columns, and normalising."""

import re
from collections.abc import Callable, Iterable

KEY_PART = re.compile(r"(?:\\.|[^|\\])+\\?")
# In the order they are applied.
_STEPS: dict[str, Callable[[str], str]] = {
    "padding": str.strip,
    "letter case": str.casefold,
    "a trailing '.0'": lambda text: re.sub(r"(?<=\d)\.0+$", "", text) if "." in text else text,
    "leading zeros": lambda text: text.lstrip("0") or text[:1],
}


def join_key(parts: Iterable[str]) -> str:
    """Join the cells of a composite key with ``|``, escaped so that no two keys collide."""
    return "|".join(part.replace("\\", "\\\\").replace("|", "\\|") for part in parts)


def normalize_id(text: str) -> str:
    """Drop padding, letter case, a trailing ``.0`` and leading zeros from each part of an id."""
    if "." not in text and "|" not in text:  # The same steps, at a fraction of the cost.
        text = text.strip().casefold()
        return text.lstrip("0") or text[:1]
    return _apply(text, _STEPS.values())


def looks_rounded(text: str) -> bool:
    """Tell whether an id is written as a float, or has no more digits than a float keeps."""
    if re.fullmatch(r"\d([.,]\d+)?[eE]\+\d+", text):
        return True
    digits = re.fullmatch(r"(\d{16,40})(\.0+)?", text)
    if digits is None or int(digits[1]) < 2**53:
        return False
    return len(digits[1].rstrip("0")) <= 15 or float(digits[1]) == int(digits[1])


def _apply(text: str, steps: Iterable[Callable[[str], str]]) -> str:
    if "|" in text:
        for step in steps:
            text = "|".join(step(part) for part in KEY_PART.findall(text))
        return text
    for step in steps:
        text = step(text)
    return text


def spelling_difference(first: str, second: str) -> str:
    """Name the steps without which the two ids would still differ."""
    needed = []
    for name in _STEPS:
        rest = [step for other, step in _STEPS.items() if other != name]
        if _apply(first, rest) != _apply(second, rest):
            needed.append(name)
    return " and ".join(needed) or "their spelling"
