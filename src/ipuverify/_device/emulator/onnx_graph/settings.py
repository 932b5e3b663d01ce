"""What PopRT's and PopART's options have in common."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

import numpy as np

from .. import SdkError
from ..arithmetic import FLOAT, HALF


class SessionChoices(NamedTuple):
    partials: str
    replicas: int = 1
    stochastic: bool = False
    hardware: bool = True
    trap: bool = False
    constant_weights: bool = True

    def partials_of(self, attributes: Mapping[str, Any]) -> np.dtype:
        """A matmul's own attribute overrules the option."""
        name = attributes.get("__partials_type", self.partials) or "float"
        if str(name).lower() not in ("half", "float"):
            raise SdkError(f"the partials type is {name!r}, but must be 'half' or 'float'")
        return HALF if name.lower() == "half" else FLOAT
