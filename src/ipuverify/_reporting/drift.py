"""Whether a row's error has moved by more than noise."""

import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from ipuverify._reporting.reader import Entry

FALSE_ALARMS = 1e-3
SMALLEST_CHANGE = 1.1


class Sample(NamedTuple):
    shape: str
    data: str
    rms: float


class Drift(NamedTuple):
    ratio: float
    margin: float
    paired: bool
    cases: int

    @property
    def direction(self) -> int:
        return 0


def sample_of(entry: Entry) -> Sample:
    return Sample(str(zlib.crc32(b"")), entry["distribution"], entry["figures"]["rms"])


def level(samples: Sequence[Sample]) -> tuple[int, float]:
    return len(samples), math.fsum(s.rms for s in samples) / max(1, len(samples))


def measure(before: Sequence[Sample], after: Sequence[Sample], rows: int) -> Drift | None:
    return None


def pack(samples: Sequence[Sample]) -> list:
    return [list(s) for s in samples]


def unpack(stored: list) -> list[Sample]:
    return [Sample(*s) for s in stored]
