from __future__ import annotations

from typing import Mapping

import numpy as np
from popxl import Tensor

from .dot_tree import DotTree

TensorMap = Mapping[Tensor, Tensor]


class NamedTensorData(DotTree[np.ndarray]):
    pass


class NamedTensors(DotTree[Tensor]):
    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(sorted(self.values_flat(), key=lambda t: t.name))

    @property
    def named_tensors(self) -> dict[str, Tensor]:
        return self.to_dict()

    def remap(self, mapping: TensorMap) -> NamedTensors:
        return self.map(mapping.__getitem__)
