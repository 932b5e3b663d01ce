"""Watching a trace op by op, and steering it."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ipuverify._budget.budget import Budget
from ipuverify._budget.formats import Array


@dataclass(frozen=True)
class Step:
    """One op of the reference, after it ran.

    Attributes:
        op: its aten name, without the overload and the in-place mark: "mm", "add", "view".
        inputs: its tensor operands. One that it wrote in place already holds the result.
        is_view: whether the outputs only relabel the memory of the first input.
    """

    op: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    is_view: bool


class Trace(Protocol):
    """What an observer may ask of the trace in progress, about any tensor or view."""

    def value(self, tensor: Tensor) -> Array:
        """Its value without rounding, in float64. Cheap, and not to be written to."""

    def is_exact(self, tensor: Tensor) -> bool:
        """Whether nothing that was rounded has gone into its memory."""

    def budget(self, tensor: Tensor) -> Budget:
        """What `judge` holds a result to. Later steps do not change it."""

    def anchor(self, tensor: Tensor, values: Tensor) -> None:
        """Goes on with `values`, of the same shape and any dtype, as its exact contents.

        Every view of the same memory sees them. An input or weight is put back afterwards.
        """

    def may_round(self, tensor: Tensor, dtype: torch.dtype) -> None:
        """Goes on as if it may have been stored in `dtype` here."""


class Observer:
    """Override either method. The torch ops that they run are not traced."""

    def meet(self, tensor: Tensor, trace: Trace) -> None:
        """Called once for each input, weight and constant, before the first op that takes it."""

    def after(self, step: Step, trace: Trace) -> None:
        """Called after each op, views and gradients included, but not for the steps inside one."""
