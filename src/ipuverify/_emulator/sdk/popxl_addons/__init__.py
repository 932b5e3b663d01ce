"""popxl-addons 3.4, emulated on the CPU."""

# ruff: noqa: F401, F403
import popxl as _popxl  # first: it makes the emulator's core importable

from .array_munging import *
from .graph import BoundGraph, GraphWithNamedArgs
from .module import Module
from .named_tensors import NamedTensors
from .ops import host_load, host_store
from .transforms import autodiff, autodiff_with_accumulation
from .utils import WeightsDict, timer
from .variable_factory import (
    NamedVariableFactories,
    VariableFactory,
    add_replica_sharded_variable_input,
    add_variable_input,
)

GIT_COMMIT = None
