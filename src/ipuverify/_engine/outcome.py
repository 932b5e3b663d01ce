"""What came of one case: the verdict on each output, and its words."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ipuverify._budget import Budget, Verdict, VerdictStatus, describe, severity


@dataclass(frozen=True)
class Comparison:
    """One output or stage. `verdict` is on `copies[worst]`, the copy that fared worst.

    After a failure, `replicas` has the replica that each element of `copies` came from.
    """

    name: str
    verdict: Verdict
    budget: Budget
    copies: torch.Tensor
    worst: int
    replicas: torch.Tensor | None

    def __str__(self) -> str:
        index, replica = self.verdict.worst_index, None
        if self.replicas is not None and index is not None:
            replica = int(self.replicas[self.worst][index])
        # A gross fault fails nearly every check, and the diagnosis says more than their figures.
        return describe(self.verdict, replica=replica, brief=True)


@dataclass(frozen=True)
class Outcome:
    comparisons: Sequence[Comparison]
    overwritten: Sequence[str]

    @property
    def worst(self) -> Comparison:
        return max(self.comparisons, key=lambda each: severity(each.verdict))

    @property
    def status(self) -> VerdictStatus:
        return VerdictStatus.FAIL if self.overwritten else self.worst.verdict.status

    def __str__(self) -> str:
        if self.overwritten:
            return f"the graph overwrote its input {', '.join(self.overwritten)}"
        which = f"in {self.worst.name}, " if len(self.comparisons) > 1 else ""
        return f"{which}{self.worst}"
