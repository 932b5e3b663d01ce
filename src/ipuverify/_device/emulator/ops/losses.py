"""addons' cross entropy over classes that are split between the members of a group.

Arrays are (groups, members, samples, classes). Labels count from each member's first class.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import SdkError, arithmetic
from .table import OPS, Call, Forward, Op, Spec


def _shape(logits: Spec, labels: Spec, **_: Any) -> list[Spec]:
    if len(logits.shape) != 2 or labels.shape != logits.shape[:1]:
        raise SdkError("the logits must be (samples, classes), with one label for each sample")
    return [Spec(labels.shape, logits.dtype), Spec(logits.shape, logits.dtype)]


def _is_label(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return labels[..., None] == np.arange(x.shape[-1])


def _losses(c: Call, logits: np.ndarray, labels: np.ndarray, **_: Any) -> list[np.ndarray]:
    """Each sample's loss, and what it would be for every class."""
    shifted = c.round(logits - logits.max((1, 3), keepdims=True))
    own = c.round(arithmetic.total(c.fpu, c.round(np.exp(shifted)), (3,)))
    every = c.round(c.round(np.log(arithmetic.ring_sum(c.fpu, own, c.out.dtype))) - shifted)
    chosen = np.where(_is_label(every, labels), every, every.dtype.type(0)).sum(3)
    return [arithmetic.ring_sum(c.fpu, chosen, c.out.dtype), every]


def _logits_gradient(c: Call, every: np.ndarray, labels: np.ndarray, dy: np.ndarray) -> np.ndarray:
    dy = dy[..., None]
    spread = c.round(c.round(np.exp(-every)) * dy)
    return np.where(_is_label(every, labels), c.round(spread - dy), spread)


def _gradient(f: Forward, dy: Any, unused: Any, **_: Any) -> list[Any]:
    return [f.emit("cross_entropy_sharded_grad", f.outputs[1], f.inputs[1], dy), None]


OPS.update(
    cross_entropy_sharded=Op(_shape, _losses, _gradient, "collective"),
    cross_entropy_sharded_grad=Op(lambda every, labels, dy: every, _logits_gradient),
)
