"""These steer the IPU's matmul planner. The emulator picks its plan from the seed instead."""

from typing import Any


def disable_fc_pass(ir: Any) -> None:
    pass


def enable_fc_pass(ir: Any) -> None:
    pass
