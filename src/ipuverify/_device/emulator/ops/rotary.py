"""Rotary position embedding, as Graphcore's two C++ ops compute it.

With the layout "pairs", feature 2i turns with feature 2i + 1. With "halves", feature i turns with
feature i + width / 2. Features from `width` on are left alone.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import SdkError, warn_of_defect
from .table import OPS, Call, Forward, Op, Spec, broadcast_shape, common_dtype


def _shape(x: Spec, sin: Spec, cos: Spec, width: int, layout: str) -> Spec:
    if (len(x.shape), len(sin.shape), len(cos.shape)) != (4, 3, 3):
        raise SdkError("x should have rank 4, and the trig tables rank 3")
    if width % 2:
        raise SdkError("rotary_dim must be a multiple of 2")
    angles = (*x.shape[:2], min(width, x.shape[3]) // 2)
    if broadcast_shape(angles, sin.shape, cos.shape) != angles:
        raise SdkError(f"the trig tables do not broadcast to {angles}")
    return Spec(x.shape, common_dtype(x, sin, cos))


def _turn(c: Call, x: np.ndarray, sin: np.ndarray, cos: np.ndarray, width: int, layout: str) -> Any:
    width = min(width, x.shape[-1])
    if layout == "halves":
        first, second = slice(width // 2), slice(width // 2, width)
    else:
        first, second = slice(0, width, 2), slice(1, width, 2)
    a, b, sin, cos = x[..., first], x[..., second], sin[:, :, :, None], cos[:, :, :, None]
    out = np.broadcast_to(x, (max(len(x), len(sin), len(cos)), *x.shape[1:])).copy()
    out[..., first] = c.round(c.round(a * cos) - c.round(b * sin))
    out[..., second] = c.round(c.round(b * cos) + c.round(a * sin))
    return out


def _turn_back(c: Call, dy: Any, sin: Any, cos: Any, width: int, layout: str) -> Any:
    """Both ops have the same gradient kernel, which is right only for pairs."""
    if layout == "halves" and width > 2:
        warn_of_defect(
            "the rotary op of the Llama and Dolly examples turns halves, but its gradient turns "
            "neighbouring pairs; write the rotation with popxl ops to train"
        )
    return _turn(c, dy, -sin, cos, width, "pairs")


def _gradient(f: Forward, dy: Any, **attributes: Any) -> list[Any]:
    return [f.emit("rotary_grad", dy, *f.inputs[1:], **attributes), None, None]


OPS.update(rotary=Op(_shape, _turn, _gradient), rotary_grad=Op(_shape, _turn_back))
