"""What a reference expects of one result."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from ipuverify._budget.estimate import Estimate, History, total
from ipuverify._budget.formats import Array
from ipuverify._budget.lowering import Lowering


@dataclass(frozen=True)
class Budget:
    estimate: Estimate
    dtype: torch.dtype
    history: History
    lowering: Lowering

    @property
    def value(self) -> torch.Tensor:
        """The reference's result without any rounding, in float64."""
        return torch.from_numpy(np.array(self.estimate.value, np.float64))

    @property
    def sigma(self) -> torch.Tensor:
        """The standard deviation that rounding can give each element."""
        return torch.from_numpy(np.array(self.spread))

    @property
    def bound(self) -> torch.Tensor:
        """The systematic error that each element may have besides."""
        return torch.from_numpy(np.array(self.systematic))

    @cached_property
    def systematic(self) -> Array:
        bound = total(self.estimate.bound, default=np.zeros(self.estimate.shape))
        return np.where(np.isnan(bound), np.inf, bound)

    @cached_property
    def spread(self) -> Array:
        """The standard deviation, raised where the samples show errors that add up."""
        variance, samples = self.estimate.variance, self.estimate.samples
        if variance is None or samples is None:
            return np.zeros(self.estimate.shape)
        with np.errstate(all="ignore"):
            sampled = np.einsum("i...,i...->...", samples, samples, dtype=np.float64)
            # One element's few samples are noisy, so they count in full only on average.
            variance = np.fmax(variance, sampled / (len(samples) + 2)) + 0 * variance
            ratio = sampled / len(samples) / variance
            known = np.isfinite(ratio)
            average = ratio.sum(where=known) / max(1, np.count_nonzero(known))
            return np.where(np.isnan(variance), np.inf, np.sqrt(variance * max(1, average)))
