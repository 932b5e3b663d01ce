"""popxl-addons 3.4, emulated on the CPU."""

# ruff: noqa: F401, F403
import popxl as _popxl  # first: it makes the emulator's core importable

from ipuverify._device.emulator import unimplemented as _unimplemented

from .array_munging import *
from .graph import BoundGraph, GraphWithNamedArgs
from .graph_cache import GraphCache, function
from .module import Module
from .named_tensors import NamedTensors
from .ops import cross_entropy, cross_entropy_with_grad, fp8_amax_scale, host_load, host_store
from .remote import (
    create_remote_buffer,
    load_remote_graph,
    named_buffers,
    named_variable_buffers,
    store_remote_graph,
)
from .seed_variable import seed_variable
from .streams import InputStreams, OutputStreams
from .task_session import TaskSession
from .transforms import (
    RemoteHandle,
    autodiff,
    autodiff_with_accumulation,
    batch_serial_buffer,
    batch_serialise,
    batch_serialise_fwd_and_grad,
    disable_fc_pass,
    enable_fc_pass,
    recompute_graph,
    set_available_memory_proportion_by_ipu,
    set_graph_available_memory_proportion_by_ipu,
)
from .utils import OrderedDict, WeightsDict, timer
from .variable_factory import (
    NamedVariableFactories,
    VariableFactory,
    add_replica_sharded_variable_input,
    add_variable_input,
)

GIT_COMMIT = None
_unimplemented.install(__name__)
