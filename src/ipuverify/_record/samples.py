"""What a passing case leaves for later runs to be compared with."""

import json
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ipuverify._record.reader import Entry

# The error of fewer elements than this is mostly luck.
_ENOUGH_ELEMENTS = 16
# An error below this share of its budget is as good as none, and has no useful logarithm.
_NEGLIGIBLE = 0.01


class Sample(NamedTuple):
    """`rms` is of error / budget. It is `typical` if it says something about other cases too."""

    params: dict[str, Any]
    distribution: str
    rounding: str
    seed: int
    elements: int
    typical: bool
    rms: float

    @property
    def case(self) -> str:
        """The same for the same case of two runs."""
        return json.dumps(self[:4], sort_keys=True)

    @property
    def log(self) -> float:
        return math.log(max(self.rms, _NEGLIGIBLE))


def sample_of(entry: Entry) -> Sample:
    figures = entry["figures"]
    place = {name: entry.get(name) for name in ("layer", "part")} if entry.get("part") else {}
    elements = max(1, int(figures.get("elements") or 1))
    # Where operands repeat, so do their errors, and a case is as good as one element.
    varied = figures.get("bound") == "statistical" and entry["distribution"] != "constant"
    return Sample(
        entry["params"] | place,
        entry["distribution"],
        entry["rounding"],
        entry["seed"],
        elements,
        varied and elements >= _ENOUGH_ELEMENTS,
        float(f"{figures['rms']:.4g}"),
    )


def level(samples: Iterable[Sample]) -> tuple[int, float]:
    """How many samples are typical, and their geometric mean."""
    logs = [sample.log for sample in samples if sample.typical]
    return len(logs), round(math.exp(statistics.fmean(logs)), 5) if logs else 0


def pack(samples: Sequence[Sample]) -> list[dict[str, Any]]:
    """For a baseline's file: the names of parameters once, and then only their values."""
    groups: dict[tuple[str, ...], list[list[Any]]] = {}
    for sample in {sample.case: sample for sample in samples}.values():
        groups.setdefault(tuple(sample.params), []).append([[*sample.params.values()], *sample[1:]])
    return [{"params": names, "cases": cases} for names, cases in groups.items()]


def unpack(stored: Iterable[dict[str, Any]]) -> list[Sample]:
    """Raises ValueError, TypeError or KeyError on anything that `pack` would not have made."""
    samples = []
    for group in stored:
        for values, distribution, rounding, seed, elements, typical, rms in group["cases"]:
            if not (0 <= rms < 1e300 and 1 <= elements < 1e300):
                raise ValueError("a figure is out of range")
            params = dict(zip(map(str, group["params"]), values, strict=True))
            samples.append(Sample(params, distribution, rounding, seed, elements, typical, rms))
    return samples
