"""Reading dates and times as people write them, as days since 1970."""

import re
from datetime import UTC, datetime

import numpy as np

from flwr_vfl.data.cells import Floats
from flwr_vfl.data.options import DateOrder

STARTS_WITH_DAY_OR_MONTH = r"^\s*([A-Za-z]+\.?,? )?\d\d?[-/.] ?\d\d?[-/.] ?\d\d"
_NAMES = "january february march april may june july august september october november december"
_MONTHS = {
    name[:length]: number
    for number, name in enumerate(_NAMES.split(), 1)
    for length in (3, 4, len(name))
}
_ISO = re.compile(r"\d{4}-\d\d-\d\d|\d{8}(?:T|$)")
_TIME = re.compile(
    r"(?:[ ,]+|t)(?:at )?(\d{1,4}):([0-5]\d)(?::(\d\d(?:[.,]\d+)?))? ?(?:([ap])\.?m\.?)? ?"
    r"(?:z|utc|gmt)? ?(?:([+-])(\d\d):?(\d\d)?)?$"
)
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_THREE_NUMBERS = re.compile(r"(\d{4}|\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d?)\.?")
_YEAR_MONTH = re.compile(r"(\d{4})[-/](\d\d)|(\d\d?)/(\d{4})")
_NAMED = re.compile(
    r"(?:(\d{4}|\d\d?)(?:st|nd|rd|th)?[-/. ]*)?([a-z]{3,9})[-/., ]*"
    r"(?:(\d\d?)(?:st|nd|rd|th)?[-/, ]+)?(\d{4}|\d\d)"
)


def read_dates(words: list[str], order: DateOrder) -> Floats:
    """Return days since 1970 in UTC, and NaN for what is no date.

    `order` applies only to three numbers that do not start with a four-digit year.
    """
    return np.array([_read(word.strip(), order) for word in words], np.float64)


def read_times(words: list[str]) -> Floats:
    """Return times of day such as ``3:05 PM``, or durations such as ``36:00``, in days, or NaN."""
    clocks = (_TIME.fullmatch(f" {word.strip().lower()}") for word in words)
    return np.array([_seconds(clock) / 86400 if clock else np.nan for clock in clocks], np.float64)


def _read(word: str, order: DateOrder) -> float:
    if not 6 <= len(word) <= 60:
        return np.nan
    if _ISO.match(word):
        try:
            moment = datetime.fromisoformat(word)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86400
        except ValueError:
            pass
    word = _WEEKDAY.sub("", " ".join(word.lower().split()))
    clock = _TIME.search(word)
    if clock and int(clock[1]) > 24:
        return np.nan
    try:
        year, month, day = _parts(word[: clock.start()] if clock else word, order)
        # Two-digit years follow the POSIX rule: 69 is 1969, and 68 is 2068.
        century = 0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000
        midnight = datetime(century + int(year), int(month), int(day), tzinfo=UTC)
        return (midnight.timestamp() + (_seconds(clock) if clock else 0)) / 86400
    except ValueError:
        return np.nan


def _parts(word: str, order: DateOrder) -> tuple[str, str, str]:
    """Return the year, the month and the day, or raise a ValueError."""
    if match := _THREE_NUMBERS.fullmatch(word):
        first, _, second, third = match.groups()
        if len(first) == 4:
            return first, second, third
        if order == "ymd" and len(first) == 2 and len(third) <= 2:
            return first, second, third
        if order != "ymd" and len(third) > 1:
            return (third, second, first) if order == "dmy" else (third, first, second)
    elif match := _YEAR_MONTH.fullmatch(word):
        return match[1] or match[4], match[2] or match[3], "1"
    elif (match := _NAMED.fullmatch(word)) and match[2] in _MONTHS:
        before, name, after, last = match.groups()
        if before and len(before) == 4:
            return before, str(_MONTHS[name]), last
        return last, str(_MONTHS[name]), before or after or "1"
    raise ValueError(word)


def _seconds(clock: re.Match[str]) -> float:
    hours, minutes, seconds, half, sign, zone_hours, zone_minutes = clock.groups()
    hour = int(hours) % 12 + 12 * (half == "p") if half else int(hours)
    zone = int(zone_hours or 0) * 60 + int(zone_minutes or 0)
    minute = hour * 60 + int(minutes) + (zone if sign == "-" else -zone)
    return minute * 60 + float((seconds or "0").replace(",", "."))
