"""The options of `compare` for a file on a target."""

from dataclasses import dataclass

import torch

from ipuverify._budget import Limits, Tolerances
from ipuverify._budget.formats import name_of
from ipuverify._budget.options import Options


@dataclass(frozen=True, kw_only=True)
class FileOptions(Options):
    """They also know the target's `chip` and `sdk`, so that the rows of its probe apply.

    `narrowest` is the file's narrowest float type. Its limits shape the budgets of an original,
    which is traced as a whole, whatever types it mixes.
    """

    table: Tolerances
    narrowest: str
    chip: str | None
    sdk: str | None

    def limits(self, dtype: torch.dtype | str | None = None) -> Limits:
        name = name_of(dtype) if isinstance(dtype, torch.dtype) else dtype or self.narrowest
        return self.table.limits(**self._selectors(name))

    def calibration(self, dtype: str) -> str | None:
        return self.table.calibration(**self._selectors(dtype))

    def _selectors(self, dtype: str) -> dict[str, str | None]:
        names = {"op": self.op, "dtype": dtype, "partials": self.partials, "target": self.target}
        return {**names, "chip": self.chip, "sdk": self.sdk}
