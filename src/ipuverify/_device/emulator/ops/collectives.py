"""Collectives. Arrays lead with (groups, members), and `group` is a `Group`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from .. import SdkError, arithmetic
from .table import OPS, Call, Forward, Op, Spec


class Group(NamedTuple):
    """A constant grouping."""

    stride: int
    size: int


_SELECTING: dict[str, Any] = {"min": np.min, "max": np.max, "and": np.all, "or": np.any}


def reduce(c: Call, x: np.ndarray, operator: str) -> np.ndarray:
    """Combine the members of each group."""
    if operator in _SELECTING:
        return _SELECTING[operator](x, axis=1, keepdims=True).astype(x.dtype)
    terms = c.round(x * x) if operator == "square_add" else x
    out = arithmetic.ring_sum(c.fpu, terms, c.out.dtype)
    return c.round(out / x.shape[1]) if operator == "mean" else out


def to_shards(flat: np.ndarray, count: int, rotation: int = 0) -> np.ndarray:
    """Cut the last axis into `count` rows, padding it with zeros and rotating each row."""
    length = -(-flat.shape[-1] // count)
    if length * count > flat.shape[-1]:
        padding = np.zeros((*flat.shape[:-1], length * count - flat.shape[-1]), flat.dtype)
        flat = np.concatenate([flat, padding], -1)
    shards = flat.reshape(*flat.shape[:-1], count, length)
    return np.roll(shards, rotation, -1) if rotation else shards


def from_shards(shards: np.ndarray, shape: tuple[int, ...], rotation: int = 0) -> np.ndarray:
    """The inverse of `to_shards`, for (groups, members, n); each group's result has `shape`."""
    flat = (np.roll(shards, -rotation, -1) if rotation else shards).reshape(len(shards), -1)
    return flat[:, : math.prod(shape)].reshape(len(shards), *shape)


def _all_reduce_shape(x: Spec, operator: str, **_: Any) -> Spec:
    if operator == "mean" and x.dtype.kind != "f":
        raise SdkError(f"a collective mean takes float16 or float32, not {x.dtype}")
    return x


def _scatter_shape(x: Spec, operator: str, group: Group, sharded: bool) -> Spec:
    _all_reduce_shape(x, operator)
    return Spec((-(-x.size // group.size),), x.dtype, x.shape if sharded else ())


def _scatter(c: Call, x: np.ndarray, operator: str, group: Group, sharded: bool) -> np.ndarray:
    rotation = c.fpu.shard_rotation(c.out.size) if c.out.meta else 0
    flat = x.reshape(*x.shape[:2], -1)
    if operator != "local":
        return to_shards(reduce(c, flat, operator)[:, 0], group.size, rotation)
    members = np.arange(group.size)
    return to_shards(flat, group.size, rotation)[:, members, members]


def _scatter_gradient(f: Forward, dy: Any, operator: str, group: Group, sharded: bool) -> Any:
    if operator != "local":
        raise SdkError("a reduce-scatter has a gradient only when it is a plain slice")
    return [f.emit("all_gather", dy, group=group, shape=f.specs[0].shape)]


def _gather_shape(x: Spec, group: Group, shape: tuple[int, ...]) -> Spec:
    if x.size not in (math.prod(shape), -(-math.prod(shape) // group.size)):
        raise SdkError(f"{group.size} shards of shape {x.shape} do not make up the shape {shape}")
    return Spec(shape, x.dtype)


def _gather(c: Call, x: np.ndarray, group: Group, shape: tuple[int, ...]) -> np.ndarray:
    rotation = c.fpu.shard_rotation(c.inputs[0].size) if c.inputs[0].meta else 0
    return from_shards(x.reshape(*x.shape[:2], -1), shape, rotation)[:, None]


def _gather_gradient(f: Forward, dy: Any, group: Group, shape: tuple[int, ...]) -> list[Any]:
    """Each replica keeps its own slice; nothing is summed."""
    mine = f.emit("reduce_scatter", dy, operator="local", group=group, sharded=False)
    return [mine.reshape(f.specs[0].shape)]


def _all_reduce(c: Call, x: np.ndarray, operator: str, **_: Any) -> np.ndarray:
    return reduce(c, x, operator)


def _swap_flags(f: Forward, dy: Any, skip: bool, skip_backward: bool, **rest: Any) -> list[Any]:
    return [f.emit("all_reduce_tp", dy, skip=skip_backward, skip_backward=skip, **rest)]


OPS.update(
    all_reduce=Op(_all_reduce_shape, _all_reduce, None, "collective"),
    # addons' form. With `skip` it cannot be compiled until a pattern turns it into an identity.
    all_reduce_tp=Op(_all_reduce_shape, _all_reduce, _swap_flags, "collective"),
    reduce_scatter=Op(_scatter_shape, _scatter, _scatter_gradient, "collective"),
    all_gather=Op(_gather_shape, _gather, _gather_gradient, "collective"),
    reduce_scatter_strided=Op(_scatter_shape, _scatter, None, "collective"),
    all_gather_strided=Op(_gather_shape, _gather, None, "collective"),
)
