"""Numbers and lists as a person reads them."""

import re
from collections.abc import Iterable, Mapping
from decimal import ROUND_CEILING, Context
from typing import Any

_UPWARDS = Context(prec=2, rounding=ROUND_CEILING)
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def tallied(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{number:,} {name}" for name, number in counts.items() if number) or "none"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def rounded_up(value: float | None) -> str:
    """Two digits, and never less than the value, so that a printed tolerance still passes."""
    if value is None:
        return ""
    value = float(_UPWARDS.create_decimal(repr(value)))
    return f"{value:g}" if value == 0 or 0.01 <= value < 1e5 else f"{value:.1e}"


def printable(text: str, most: int = 4000) -> str:
    """With control characters spelt out, and the middle of a very long text left out."""
    if len(text) > most:
        text = f"{text[: most // 2]} [...] {text[-most // 2 :]}"
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def ranges(numbers: Iterable[int]) -> str:
    """1, 2, 3, 8 as "1-3 8"."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    return " ".join("-".join(map(str, run)) for run in runs)


def spans(sizes: Mapping[str, set[Any]]) -> str:
    """Each parameter with its least and greatest value, or its few choices."""
    parts = []
    for name, values in sizes.items():
        if len(values) > 1 and all(type(value) in (int, float) for value in values):
            parts.append(f"{name} {min(values)} to {max(values)}")
        elif len(values) <= 6:
            parts.append(f"{name} {' or '.join(sorted(map(str, values)))}")
        else:
            parts.append(f"{name} ({len(values)} values)")
    return ", ".join(parts)
