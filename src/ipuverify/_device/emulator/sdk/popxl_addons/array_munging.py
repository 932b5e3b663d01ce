"""Cutting host arrays into shards and putting them together again."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Sequence

import numpy as np

from ipuverify._device.emulator import warn_of_defect

__all__ = [
    "handle_negative_axis",
    "pad_axis",
    "repeat",
    "repeat_axis",
    "repeat_shard",
    "shard",
    "shard2D",
    "split2D",
    "squeeze_safe",
    "tensor_parallel_input",
    "unshard",
    "unshard2D",
    "unshard_arrays",
]


def handle_negative_axis(x: np.ndarray, axis: int) -> int:
    if not -x.ndim <= axis < x.ndim:
        raise IndexError(f"Axis {axis} is out of range for an array of rank {x.ndim}")
    return axis % x.ndim


def shard(x: np.ndarray, n: int, axis: int) -> np.ndarray:
    """`n` equal pieces of `axis`, stacked on a new first axis, even for n = 1."""
    return np.stack(np.split(x, n, handle_negative_axis(x, axis)))


def unshard_arrays(xs: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """Join shards that each lead with an axis of length 1."""
    return np.concatenate(xs, axis + (axis >= 0)).squeeze(0)


def unshard(x: np.ndarray, axis: int) -> np.ndarray:
    return np.concatenate(list(x), axis)


def repeat(x: np.ndarray, n: int, axis: int = 0) -> np.ndarray:
    """`n` copies along a new axis."""
    return np.stack([x] * n, axis)


def repeat_axis(x: np.ndarray, n: int, axis: int = 0) -> np.ndarray:
    """`n` copies along an existing axis."""
    return np.concatenate([x] * n, axis)


def split2D(x: np.ndarray, n_1: int, n_2: int, axis_1: int, axis_2: int) -> list[list[np.ndarray]]:
    return [np.split(band, n_2, axis_2) for band in np.split(x, n_1, axis_1)]


def shard2D(x: np.ndarray, n_1: int, n_2: int, axis_1: int, axis_2: int) -> np.ndarray:
    """n_1 * n_2 blocks, the second index running fastest."""
    return np.stack([block for band in split2D(x, n_1, n_2, axis_1, axis_2) for block in band])


def unshard2D(x: np.ndarray, n_1: int, n_2: int, axis_1: int, axis_2: int) -> np.ndarray:
    assert len(x) == n_1 * n_2
    return np.concatenate([unshard(band, axis_2) for band in np.split(x, n_1)], axis_1)


def repeat_shard(
    x: np.ndarray,
    n_repeats: int,
    n_shards: int,
    shard_axis: int,
    sharded_tensor: str = "contiguous",
) -> np.ndarray:
    if sharded_tensor not in ("contiguous", "strided"):
        raise ValueError(
            f"sharded_tensor should be 'contiguous' or 'strided', not {sharded_tensor}"
        )
    order = np.arange(n_repeats * n_shards)
    if sharded_tensor == "strided":
        order = order.reshape(n_shards, n_repeats).T.reshape(-1)
        if (order % n_shards != np.arange(order.size) // n_repeats).any():
            warn_of_defect('repeat_shard("strided") misorders unequal counts; use np.repeat')
    return shard(x, n_shards, shard_axis)[order % n_shards]


def _check_factors(tp: int, rf: int) -> None:
    if rf % tp:
        raise ValueError(f"tensor parallel factor {tp} does not divide replication factor {rf}")


def tensor_parallel_input(
    input_data: np.ndarray, tp: int, rf: int, repeat_fn: Callable[..., Any] | None = None
) -> np.ndarray:
    """Give each row of `input_data` to `tp` neighbouring replicas."""
    _check_factors(tp, rf)
    rows = np.expand_dims(input_data, 1)
    copies = [repeat_fn(rows.copy(), i) if repeat_fn else rows for i in range(tp)]
    return squeeze_safe(np.concatenate(copies, 1).reshape(-1, rf, *input_data.shape[1:]), [0, 1])


def tensor_parallel_output(
    output_data: np.ndarray,
    num_host_transfers: int,
    tp: int,
    rf: int,
    data_shape: Sequence[int],
    tp_identical: bool = True,
    true_num_host_transfers: int | None = None,
) -> np.ndarray:
    _check_factors(tp, rf)
    transfers = output_data.reshape(num_host_transfers, rf, *data_shape)[:true_num_host_transfers]
    rows = transfers.reshape(-1, tp, *data_shape)
    return rows[:, 0] if tp_identical else rows


def pad_axis(x: np.ndarray, n: int, axis: int, value: float = 0) -> np.ndarray:
    """Pad the end of `axis` up to length `n`."""
    assert x.shape[axis] <= n
    widths = [(0, n - size if i == axis % x.ndim else 0) for i, size in enumerate(x.shape)]
    return np.pad(x, widths, constant_values=value)


def squeeze_safe(x: np.ndarray, axis: int | Iterable[int] | None = None) -> np.ndarray:
    """Drop those of the given axes whose length is 1."""
    if axis is None:
        return np.squeeze(x)
    axes = {handle_negative_axis(x, i) for i in ([axis] if isinstance(axis, int) else axis)}
    return np.squeeze(x, tuple(i for i in axes if x.shape[i] == 1))
