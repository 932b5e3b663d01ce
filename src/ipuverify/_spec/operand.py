"""The tensors that a layer takes."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ipuverify._errors import UsageError, require_choice
from ipuverify._spec.placement import Split

KINDS = ("input", "variable", "weight", "gain", "bias")
ROWS = Split("data_parallel")


@dataclass(frozen=True)
class Operand:
    """One whole, unsharded tensor that a layer takes.

    Args:
        shape: with the rows of all data-parallel groups, one group after another.
        kind: an "input" is streamed to the replicas as `split` says. The others go whole to the
            graph's loader: a "weight" ([out, in], scaled by its fan-in), a "gain" (around 1),
            a "bias", or a "variable" (drawn like an input).
        split: where it lies. For what is not an input, this only shapes the unequal-shards data.
        dtype: where it differs from the row's.
        peak: given the largest number of the format, the largest value worth drawing.
        below: for token ids and other indices, the number that they stay under. They are drawn
            from 0 up, as int32 unless `dtype` says otherwise.
    """

    shape: tuple[int, ...]
    kind: str = "input"
    split: Split = field(default_factory=Split)
    dtype: str | None = None
    peak: Callable[[float], float] = float
    below: int | None = None

    def __post_init__(self) -> None:
        require_choice("kind", self.kind, KINDS)
        if self.below is not None:
            if self.below < 1:
                raise UsageError(f"below is {self.below!r}; use a whole number from 1 up")
            object.__setattr__(self, "dtype", self.dtype or "int32")


def token_rows(
    tokens: int, hidden: int, data_parallel: int = 1, peak: Callable[[float], float] = float
) -> Operand:
    """The usual input: each data-parallel group has `tokens` rows of its own."""
    return Operand((data_parallel * tokens, hidden), split=ROWS, peak=peak)
