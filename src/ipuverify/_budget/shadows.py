"""Estimates kept beside torch's storages, so that views and in-place ops need no rules."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ipuverify._budget.estimate import Estimate, History, fewest_samples
from ipuverify._budget.formats import DOUBLE, Array, as_float64


def _whole(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def _fills_storage(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _window(tensor: Tensor) -> Callable[[Array], Array]:
    """Views the last axis of an array as `tensor` views its storage."""

    def view(flat: Array) -> Array:
        flat = flat[..., tensor.storage_offset() :]
        strides = (*flat.strides[:-1], *(step * flat.strides[-1] for step in tensor.stride()))
        return np.lib.stride_tricks.as_strided(flat, (*flat.shape[:-1], *tensor.shape), strides)

    return view


class Shadows:
    """A tensor without a shadow is exact, and holds its own value."""

    def __init__(self) -> None:
        self._kept: Any = weakref.WeakKeyDictionary()

    def history(self, tensor: Tensor) -> History | None:
        kept = self._kept.get(tensor.untyped_storage())
        return kept and kept[1]

    def read(self, tensor: Tensor) -> Estimate:
        kept = self._kept.get(tensor.untyped_storage())
        if kept is None:
            return Estimate(tensor)
        if _fills_storage(tensor):
            return kept[0] if kept[0].shape == tensor.shape else kept[0].reshaped(tensor.shape)
        return kept[0].reshaped((kept[0].value.size,)).moved(_window(tensor))

    def write(self, tensor: Tensor, x: Estimate, history: History) -> None:
        storage = tensor.untyped_storage()
        if x.shape != tensor.shape:
            x = x.reshaped((1,) * (tensor.ndim - len(x.shape)) + x.shape)
            x = Estimate(np.broadcast_to(x.value, tensor.shape), x.variance, x.samples, x.bound)
        if x.exact:
            tensor.copy_(torch.from_numpy(np.array(x.value)))
        if not _fills_storage(tensor):
            before = self.read(_whole(tensor))
            history.absorb(self.history(tensor) or History())
            count = fewest_samples(before, x)
            parts = [np.array(part) for part in before.filled(count)]
            for part, new in zip(parts, x.filled(count), strict=True):
                _window(tensor)(part)[...] = new
            x = Estimate.trimmed(*parts)
        if x.exact:
            self._kept.pop(storage, None)
        else:
            self._kept[storage] = x, history

    def anchor(self, tensor: Tensor, values: Tensor) -> None:
        """Makes `values` its exact contents. Those that its dtype cannot hold stay beside it."""
        stored = values.to(tensor.dtype)
        if stored.dtype == values.dtype or (stored.to(values.dtype) == values).all():
            if _fills_storage(tensor) or self.history(tensor) is None:
                self._kept.pop(tensor.untyped_storage(), None)
            else:
                self.write(tensor, Estimate(as_float64(stored)), History())
            tensor.copy_(stored)
        else:
            exact = Estimate(as_float64(values))
            # No bound at all would mean that the tensor holds its own value.
            self.write(tensor, exact.loosened(DOUBLE.unit * np.abs(exact.value)), History())
            tensor.copy_(stored)
