"""Ops that move data without changing it."""

from __future__ import annotations

import itertools
import math
import sys
from typing import Any, Sequence

import numpy as np

from .. import SdkError, arithmetic
from .table import OPS, Call, Forward, Op, Spec, checked_axis, common_dtype, same

_REPLICAS = slice(None)


def _zeros(c: Call, spec: Spec) -> np.ndarray:
    return np.zeros((1, *spec.shape), arithmetic.widen(np.empty(0, spec.dtype)).dtype)


def _reshape_shape(x: Spec, shape: tuple[int, ...]) -> Spec:
    if math.prod(shape) != x.size:
        raise SdkError(f"cannot reshape {x.shape} to {shape}: the numbers of elements differ")
    return Spec(shape, x.dtype)


def _transpose_shape(x: Spec, permutation: tuple[int, ...]) -> Spec:
    if sorted(permutation) != list(range(len(x.shape))):
        raise SdkError(f"{permutation} is not a permutation of the axes of shape {x.shape}")
    return Spec(tuple(x.shape[i] for i in permutation), x.dtype)


def _transpose_gradient(f: Forward, dy: Any, permutation: tuple[int, ...]) -> list[Any]:
    return [dy.transpose([permutation.index(i) for i in range(len(permutation))])]


def _slice_shape(x: Spec, slices: tuple[slice, ...]) -> Spec:
    return Spec(tuple(len(range(n)[part]) for n, part in zip(x.shape, slices)), x.dtype)


def _unslice(c: Call, x: np.ndarray, slices: tuple[slice, ...], spec: Spec) -> np.ndarray:
    out = np.zeros((len(x), *spec.shape), x.dtype)
    out[(_REPLICAS, *slices)] = x
    return out


def along(axis: int, part: slice, rank: int) -> tuple[slice, ...]:
    """The slices that take `part` of one axis."""
    return tuple(part if i == axis else slice(None) for i in range(rank))


def _concat_shape(*specs: Spec, axis: int) -> Spec:
    axis = checked_axis(axis, len(specs[0].shape))
    if len({(len(s.shape), s.shape[:axis], s.shape[axis + 1 :]) for s in specs}) > 1:
        raise SdkError(f"cannot concatenate {[s.shape for s in specs]} along axis {axis}")
    shape = list(specs[0].shape)
    shape[axis] = sum(spec.shape[axis] for spec in specs)
    return Spec(tuple(shape), common_dtype(*specs))


def _on_every_replica(*arrays: np.ndarray) -> list[np.ndarray]:
    count = max(map(len, arrays))
    return [np.broadcast_to(x, (count, *x.shape[1:])) for x in arrays]


def _concat(c: Call, *arrays: np.ndarray, axis: int) -> np.ndarray:
    return np.concatenate(_on_every_replica(*arrays), axis + (axis >= 0))


def _concat_gradient(f: Forward, dy: Any, axis: int) -> list[Any]:
    ends = [0, *itertools.accumulate(spec.shape[axis] for spec in f.specs)]
    parts = (along(axis % dy.rank, slice(a, b), dy.rank) for a, b in zip(ends, ends[1:]))
    return [f.emit("slice", dy, slices=slices) for slices in parts]


def _gather_shape(x: Spec, indices: Spec, axis: int, zero_outside: bool) -> Spec:
    return Spec((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)


def _gather(c: Call, x: np.ndarray, indices: np.ndarray, axis: int, zero_outside: bool) -> Any:
    """What an index outside the axis reads is undefined on an IPU. Here it is the nearest row."""
    x, indices = _on_every_replica(x, indices)
    out = np.stack([one.take(at, axis, mode="clip") for one, at in zip(x, indices)])
    if not zero_outside:
        return out
    inside = (indices >= 0) & (indices < x.shape[axis + 1])
    mask = inside.reshape(len(x), *(1,) * axis, *indices.shape[1:], *(1,) * (x.ndim - axis - 2))
    return np.where(mask, out, x.dtype.type(0))


def _ungather(c: Call, dy: np.ndarray, indices: np.ndarray, spec: Spec, axis: int) -> np.ndarray:
    dy, indices = _on_every_replica(dy, indices)
    length = spec.shape[axis]
    indices = np.where((indices >= 0) & (indices < length), indices, length)  # to a spare row
    out = np.zeros((len(dy), *spec.shape[:axis], length + 1, *spec.shape[axis + 1 :]), dy.dtype)
    for one, at, update in zip(out, indices, dy):
        where: Any = (*(slice(None),) * axis, at)
        np.add.at(one, where, update)
    return c.round(np.delete(out, length, axis + 1))


def _gather_gradient(f: Forward, dy: Any, axis: int, zero_outside: bool) -> list[Any]:
    return [f.emit("ungather", dy, f.inputs[1], spec=f.specs[0], axis=axis), None]


def _print(c: Call, x: np.ndarray, title: str | None, show: Any, **_: Any) -> np.ndarray:
    for row in x if title is not None else ():
        print(f"{title}: {show(row)}", file=sys.stderr)
    return x


def _print_gradient(f: Forward, dy: Any, title: Any, show: Any, backward: str | None) -> list[Any]:
    return [f.emit("print", dy, title=backward, show=show, backward=None)]


def _window(x: Spec, index: np.ndarray, axes: Sequence[int], sizes: Sequence[int]) -> Any:
    """A dynamic slice's positions. They wrap around the end of an axis."""
    positions = [np.arange(n) for n in x.shape]
    for start, axis, size in zip(index.reshape(-1), axes, sizes):
        positions[axis] = (int(start) + np.arange(size)) % x.shape[axis]
    return np.ix_(*positions)


def _dynamic_slice_shape(x: Spec, index: Spec, axes: Sequence[int], sizes: Sequence[int]) -> Spec:
    shape = list(x.shape)
    for axis, size in zip(axes, sizes):
        shape[checked_axis(axis, len(shape))] = size
    return Spec(tuple(shape), x.dtype)


def _dynamic_slice(c: Call, x: np.ndarray, index: np.ndarray, **window: Any) -> np.ndarray:
    pairs = zip(*_on_every_replica(x, index))
    return np.stack([one[_window(c.inputs[0], at, **window)] for one, at in pairs])


def _dynamic_update(c: Call, *arrays: np.ndarray, **window: Any) -> np.ndarray:
    x, index, update = _on_every_replica(*arrays)
    out = x.copy()
    for one, at, new in zip(out, index, update):
        positions = _window(c.out, at, **window)
        one[positions] = new.reshape([p.size for p in positions])
    return out


def _dynamic_slice_gradient(f: Forward, dy: Any, **window: Any) -> list[Any]:
    zeros = f.emit("zeros", spec=f.specs[0])
    return [f.emit("dynamic_update", zeros, f.inputs[1], dy, **window), None]


def _dynamic_update_gradient(f: Forward, dy: Any, **window: Any) -> list[Any]:
    index, zeros = f.inputs[1], f.emit("zeros", spec=f.specs[2])
    inside = f.emit("dynamic_slice", dy, index, **window).reshape(f.specs[2].shape)
    return [f.emit("dynamic_update", dy, index, zeros, **window), None, inside]


def _exact(*functions: Any) -> Op:
    return Op(*functions)._replace(kind="exact")


OPS.update(
    zeros=_exact(lambda spec: spec, _zeros),
    identity=_exact(same, lambda c, x: x, lambda f, dy: [dy]),
    detach=_exact(same, lambda c, x: x, lambda f, dy: [None]),
    reshape=_exact(
        _reshape_shape,
        lambda c, x, shape: x.reshape(len(x), *shape),
        lambda f, dy, shape: [f.emit("reshape", dy, shape=f.specs[0].shape)],
    ),
    expand=_exact(
        lambda x, shape: Spec(shape, x.dtype),
        lambda c, x, shape: np.broadcast_to(x, (len(x), *shape)),
    ),
    transpose=_exact(
        _transpose_shape,
        lambda c, x, permutation: x.transpose(0, *(i + 1 for i in permutation)),
        _transpose_gradient,
    ),
    slice=_exact(
        _slice_shape,
        lambda c, x, slices: x[(_REPLICAS, *slices)],
        lambda f, dy, slices: [f.emit("unslice", dy, slices=slices, spec=f.specs[0])],
    ),
    unslice=_exact(lambda x, slices, spec: spec, _unslice),
    concat=_exact(_concat_shape, _concat, _concat_gradient),
    gather=_exact(_gather_shape, _gather, _gather_gradient),
    print=_exact(same, _print, _print_gradient),
    ungather=Op(lambda dy, indices, spec, **how: spec, _ungather),
    dynamic_slice=_exact(_dynamic_slice_shape, _dynamic_slice, _dynamic_slice_gradient),
    dynamic_update=_exact(same, _dynamic_update, _dynamic_update_gradient),
)
