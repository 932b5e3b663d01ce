"""The op table. One op is one entry: its shape rule, its arithmetic and its gradient."""

from __future__ import annotations

import math
from typing import Any, Callable, NamedTuple, Protocol, Sequence

import numpy as np

from .. import SdkError
from ..arithmetic import Fpu


class Spec(NamedTuple):
    """One replica's tensor. `meta` is the shape of the whole, if it is an RTS shard."""

    shape: tuple[int, ...]
    dtype: np.dtype
    meta: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Call(NamedTuple):
    """What an op's arithmetic knows besides its arrays and attributes."""

    fpu: Fpu
    inputs: Sequence[Spec]
    out: Spec  # the first output

    def round(self, x: np.ndarray) -> np.ndarray:
        return self.fpu.round(x, self.out.dtype)


class Forward(Protocol):
    """A gradient rule's view of its forward op. Tensors here belong to the gradient graph."""

    @property
    def inputs(self) -> Sequence[Any]: ...

    @property
    def outputs(self) -> Sequence[Any]: ...

    @property
    def specs(self) -> Sequence[Spec]: ...

    def emit(self, op: str, *inputs: Any, **attributes: Any) -> Any: ...


class Op(NamedTuple):
    """An entry of `OPS`. Every function also takes the node's attributes as keywords.

    shape:    `(*specs) -> Spec`, or a list for several outputs; raises SdkError to refuse.
    compute:  `(call, *arrays) -> array`, or a list. Arrays are widened (see `arithmetic`), are
              never written to, and have a leading replica axis whose length may be 1.
    gradient: `(forward, *output_gradients) -> [gradient or None for each input]`, by emitting ops.
    kind:     "rounds"; "exact", which never rounds; or "collective", whose arrays lead with
              (groups, members) and whose result may have one member.
    """

    shape: Callable[..., Any]
    compute: Callable[..., Any]
    gradient: Callable[..., Sequence[Any]] | None = None
    kind: str = "rounds"


OPS: dict[str, Op] = {}


def same(x: Spec, *others: Spec, **attributes: Any) -> Spec:
    """The shape rule of an op whose output is like its first input."""
    return x


def common_dtype(*specs: Spec) -> np.dtype:
    dtypes = {spec.dtype for spec in specs}
    if len(dtypes) > 1:
        names = " and ".join(str(spec.dtype) for spec in specs)
        raise SdkError(f"np broadcasting failed, incompatible types {names}")
    return specs[0].dtype


def broadcast_shape(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise SdkError(f"np broadcasting failed, frames {shapes} are not aligned") from None


def broadcast(*specs: Spec, **attributes: Any) -> Spec:
    """The shape rule of elementwise ops: no type promotion, and at most one meta shape."""
    metas = {spec.meta for spec in specs if spec.meta}
    if len(metas) > 1:
        raise SdkError(f"incompatible meta shapes {sorted(metas)}")
    shape = broadcast_shape(*(spec.shape for spec in specs))
    return Spec(shape, common_dtype(*specs), metas.pop() if metas else ())


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise SdkError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return int(axis) % rank


def aligned(*arrays: np.ndarray) -> list[np.ndarray]:
    """The arrays at one rank, padded after the replica axis so that numpy broadcasts them."""
    rank = max(x.ndim for x in arrays)
    return [x[(slice(None), *(None,) * (rank - x.ndim))] for x in arrays]


def unbroadcast(f: Forward, gradient: Any, shape: tuple[int, ...]) -> Any:
    """Sum a gradient over the axes along which an operand of `shape` was broadcast."""
    if gradient.shape == shape:
        return gradient
    padded = (1,) * (len(gradient.shape) - len(shape)) + shape
    axes = tuple(i for i, n in enumerate(padded) if n != gradient.shape[i])
    return (
        f.emit("sum", gradient, axes=axes, keepdims=True).reshape(shape)
        if axes
        else gradient.reshape(shape)
    )
