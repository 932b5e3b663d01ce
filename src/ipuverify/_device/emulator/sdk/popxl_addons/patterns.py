from popxl import Ir
from popxl._schedule import apply_identity_patterns

patterns_level = {"no_patterns": False, "minimal": False, "default": True, "all": True}


def apply_pre_alias_patterns(ir: Ir, level: str = "default") -> None:
    """Needed before a session if any `*_identical_*` all-reduce is left in a forward graph."""
    if patterns_level[level]:
        for graph in ir._graphs:
            apply_identity_patterns(graph)
