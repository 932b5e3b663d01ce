"""A Hypothesis backend that spreads a test's few cases over its parameters.

Hypothesis's own search follows each new case with several near copies, so 30 cases can lack a
whole distribution, or any long row. Failures are still shrunk by Hypothesis's own backend.
"""

import random
from collections import Counter
from typing import Any, ClassVar

from hypothesis.internal.conjecture.providers import AVAILABLE_PROVIDERS, HypothesisProvider

BACKEND = "ipuverify"
# A longer range of integers is cut into this many bands.
_BANDS = 8

# A range, how often this case has drawn from it before, and a band of it.
Choice = tuple[int, int, int, int]


class Spreading(HypothesisProvider):
    """Each integer comes from the band that has least often met this case's earlier choices."""

    _chance: ClassVar[random.Random] = random.Random(0)
    _met: ClassVar[Counter[tuple[Choice | None, Choice]]] = Counter()
    _later: ClassVar[random.Random] = _chance
    _left: ClassVar[int] = 0

    @classmethod
    def start(cls, seed: int, *, common_seed: int, common: int) -> None:
        """Begins a test. Hypothesis makes an instance for each case, and gives it no arguments.

        After its simplest case, `common` come from `common_seed`, so that any two runs share some.
        """
        AVAILABLE_PROVIDERS[BACKEND] = f"{__name__}.{cls.__name__}"
        cls._chance, cls._met = random.Random(common_seed), Counter()
        cls._later = cls._chance if seed == common_seed else random.Random(seed)
        cls._left = common

    @classmethod
    def is_common(cls) -> bool:
        """Whether the latest case is one of those. A failure keeps the answer while it shrinks."""
        return cls._left >= 0

    @classmethod
    def _begin_case(cls) -> None:
        cls._left -= 1
        if cls._left < 0:
            cls._chance = cls._later

    def __init__(self, data: Any, /) -> None:
        super().__init__(data)
        # None stands for the case itself, and so counts each band's own uses.
        self._earlier: list[Choice | None] = [None]
        self._ranges: Counter[tuple[int, int]] = Counter()

    def draw_integer(
        self, min_value: int | None = None, max_value: int | None = None, **options: Any
    ) -> int:
        # A case with this many choices is drawing data, which needs no spreading.
        if min_value is None or max_value is None or len(self._earlier) > 32:
            return super().draw_integer(min_value, max_value, **options)
        if not self._ranges:
            self._begin_case()
        size, ends = max_value - min_value + 1, (min_value, max_value)
        bands = min(size, _BANDS)
        self._ranges[ends] += 1
        choices = [(*ends, self._ranges[ends], band) for band in range(bands)]
        self._chance.shuffle(choices)
        choice = min(choices, key=lambda c: sum(self._met[other, c] for other in self._earlier))
        self._met.update((other, choice) for other in self._earlier)
        self._earlier.append(choice)
        band = choice[-1]
        return min_value + self._chance.randrange(size * band // bands, size * (band + 1) // bands)
