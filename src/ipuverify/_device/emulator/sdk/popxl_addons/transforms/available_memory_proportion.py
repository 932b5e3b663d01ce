"""These steer the IPU's matmul planner. The emulator picks its plan from the seed instead."""

from typing import Any


def set_available_memory_proportion_by_ipu(ir: Any, proportions: Any) -> None:
    pass


def set_graph_available_memory_proportion_by_ipu(graph: Any, proportions: Any) -> None:
    pass
