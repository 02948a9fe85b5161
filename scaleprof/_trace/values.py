"""Reads the numbers of a trace, whatever stands in their place."""

import math
import re
from decimal import Decimal
from typing import Any

from scaleprof._trace.tables import NO_ID

_LATEST_US = 4 * 10**15  # sums and differences of two times must fit 64 bits, in nanoseconds
_LARGEST = 2**62


def whole_number(value: Any) -> int:
    """An id or a count, or else NO_ID. Tools that rewrite traces may spell 7 as 7.0 or "7"."""
    if type(value) is int:
        return value if 0 <= value < _LARGEST else NO_ID
    if type(value) is str and value.isdecimal() and len(value) < 20:
        return whole_number(int(value))
    if type(value) in (Decimal, float) and 0 <= value < _LARGEST and value == int(value):
        return int(value)
    return NO_ID


def whole_or_none(value: Any) -> int | None:
    return None if (number := whole_number(value)) == NO_ID else number


def real_number(value: Any) -> float:
    """NaN for what is not a finite number."""
    is_number = type(value) in (int, Decimal) and -_LARGEST < value < _LARGEST
    return float(value) if is_number else math.nan


def nanoseconds(microseconds: Any) -> int | None:
    if type(microseconds) is str and re.fullmatch(r"-?[0-9]{1,16}(\.[0-9]+)?", microseconds):
        microseconds = Decimal(microseconds)
    if type(microseconds) in (int, Decimal) and -_LATEST_US < microseconds < _LATEST_US:
        return int(microseconds * 1000)
    return None
