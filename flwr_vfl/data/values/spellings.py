"""Finding labels or categories that are probably one word, typed in different ways."""

import re
import unicodedata
from collections.abc import Iterable

# A sign at the end belongs to the word, as in the grade "B-".
_PUNCTUATION = re.compile(r"[\s_.,;:!?'\"()/]|-(?=.)")


def near_duplicates(words: Iterable[str]) -> list[list[str]]:
    """Return the groups of `words` that differ only in punctuation or in full-width letters."""
    groups: dict[str, list[str]] = {}
    for word in words:
        if any(character.isalpha() for character in word):
            key = _PUNCTUATION.sub("", unicodedata.normalize("NFKC", word).casefold())
            groups.setdefault(key, []).append(word)
    return [group for group in groups.values() if len(group) > 1]
