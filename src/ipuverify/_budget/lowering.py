"""What an implementation may do beyond the roundings that the reference spells out."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch

from ipuverify._errors import UsageError, require_choice

_CHOICES = {
    "partials": ("float32", "float16"),
    "rounding": ("nearest", "stochastic"),
    "arithmetic": ("ieee", "ipu"),
    "variance": ("stable", "one_pass"),
    "gelu": ("exact", "ipu_half"),
}


@dataclass(frozen=True)
class Lowering:
    """The options of `compare`, which describes them."""

    partials: Any = "float32"
    shards: int | tuple[int, ...] = 1
    rounding: str = "nearest"
    arithmetic: str = "ieee"
    variance: str = "stable"
    gelu: str = "exact"

    def __post_init__(self) -> None:
        if isinstance(self.partials, torch.dtype):
            object.__setattr__(self, "partials", str(self.partials).removeprefix("torch."))
        elif isinstance(self.partials, np.dtype | type):
            object.__setattr__(self, "partials", np.dtype(self.partials).name)
        for name, choices in _CHOICES.items():
            require_choice(name, getattr(self, name), choices)
        for count in self._counts or [0]:
            if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
                raise UsageError(f"shards is {self.shards!r}; use a whole number from 1 up")

    @property
    def _counts(self) -> tuple[int, ...]:
        return tuple(self.shards) if isinstance(self.shards, tuple | list) else (self.shards,)

    def splits(self, length: int) -> list[int]:
        """The numbers of shards, above one, over which a sum of `length` terms may be split."""
        return sorted({min(int(count), length) for count in self._counts} - {0, 1})

    def __str__(self) -> str:
        parts = [f"{self.partials} partials", f"{self.rounding} rounding"]
        parts += [f"{self.shards} shards"] * bool(self.splits(2))
        parts += ["one-pass variance"] * (self.variance == "one_pass")
        parts += ["the IPU's half GELU"] * (self.gelu == "ipu_half")
        return ", ".join([*parts, f"{self.arithmetic.upper()} arithmetic"])
