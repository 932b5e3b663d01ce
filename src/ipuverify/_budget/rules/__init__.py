"""One rule for each primitive of torch, and none for any layer."""

from ipuverify._budget.rules import activations, elementwise, norms, reductions, selection, softmax  # noqa: F401
from ipuverify._budget.rules.table import EXACT, RULES

__all__ = ["EXACT", "RULES"]
