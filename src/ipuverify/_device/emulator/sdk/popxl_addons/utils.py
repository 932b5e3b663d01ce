from __future__ import annotations

import collections
import contextlib
import logging
import time
from typing import Any, Iterator, MutableMapping, TypeVar

import numpy as np
import popxl
from popxl.tensor import Variable

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


@contextlib.contextmanager
def null_context() -> Iterator[None]:
    yield


class OrderedDict(collections.OrderedDict, MutableMapping[_Key, _Value]):
    def idx(self, idx: int) -> _Value:
        return list(self.values())[idx]


@contextlib.contextmanager
def timer(title: str | None = None, log_to_wandb: bool = True) -> Iterator[None]:
    start = time.perf_counter()
    yield
    logging.info("%s took %.2f minutes", title or "That", (time.perf_counter() - start) / 60)


class WeightsDict(MutableMapping[Variable, np.ndarray]):
    """A dict that refuses an array whose dtype or shape is not its variable's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.dict: dict[Variable, np.ndarray] = {}
        self.update(*args, **kwargs)

    def __setitem__(self, key: Variable, value: np.ndarray) -> None:
        if (key.dtype, key.shape_on_host) != (popxl.dtype.as_dtype(value), value.shape):
            raise ValueError(
                f"{key}, of shape {key.shape_on_host} on the host, cannot hold an array of "
                f"{value.dtype} and shape {value.shape}"
            )
        self.dict[key] = value

    def __getitem__(self, key: Variable) -> np.ndarray:
        return self.dict[key]

    def __delitem__(self, key: Variable) -> None:
        del self.dict[key]

    def __len__(self) -> int:
        return len(self.dict)

    def __iter__(self) -> Iterator[Variable]:
        return iter(self.dict)
