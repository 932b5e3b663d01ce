"""Names of SDK 3.4 that the emulator leaves out. They can be imported, and raise when used."""

from __future__ import annotations

import importlib
import sys
import types
from typing import Any, NoReturn

_CONV = "conv conv_pow2scaled conv_transpose conv_transpose_pow2scaled PadType"
_LOCATIONS = "TensorStorage TensorLocation ReplicatedTensorSharding TileSet ExecutionContext"
_FLOPS = "total_FLOPs evaluate_ir_FLOPs evaluate_FLOPs print_FLOPs format_flops_scientific"
_ROUTING = "route_tensor_into_graph is_subgraph"

# By module. A module that has no file is made up of these alone.
NAMES = {
    "popxl": _LOCATIONS,
    "popxl.tensorlocation": _LOCATIONS,
    "popxl.fp8_utils": "host_fp8_mse_scale host_fp8_mse_scale_pb",
    "popxl.ops": f"{_CONV} average_pool max_pool batch_norm_inference conditional_with_info "
    "groupedgather histogram interpolate median roi_align scatter scatter_reduce",
    "popxl.ops.collectives": "all_reduce all_reduce_identical_inputs "
    "all_reduce_identical_grad_inputs CommGroup CommGroupType",
    "popxl_addons": f"{_FLOPS} {_ROUTING} pipelined_execution print_tensor "
    "print_text write_variables_pb",
    "popxl_addons.debugging": "print_tensor print_text",
    "popxl_addons.layers": "Conv2D",
    "popxl_addons.layers.conv": "Conv2D",
    "popxl_addons.named_tensors": "print_named_tensors",
    "popxl_addons.ops.cross_entropy_sharded_wr_loss": "cross_entropy_sharded_wr_loss",
    "popxl_addons.ops.fp8_mse_scale": "fp8_mse_scale",
    "popxl_addons.ops.fp8_utils": "float8_143_def float8_152_def",
    "popxl_addons.ops.linear_layout": "linear_layout",
    "popxl_addons.ops.static_sparse_ops": "dense_const_sparse_matmul random_sparse",
    "popxl_addons.performance_utils": _FLOPS,
    "popxl_addons.route_tensor": _ROUTING,
    "popxl_addons.task_session": "initialise_memmap_dir_from_checkpoint write_variables_pb",
    "popxl_addons.transforms.autodiff": "remap_grad_info",
    "popxl_addons.transforms": "pipelined_execution",
    "popxl_addons.transforms.pipelining": "pipelined_execution",
    "popxl_addons.transforms.recomputation": "add_recompute_inputs",
}


class _Missing(type):
    """A class, so that it can stand in an annotation or a list of bases."""

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"the emulator does not implement {cls.__qualname__}")

    def __getattr__(cls, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        cls()


def missing(name: str) -> Any:
    """A stand-in for the SDK's `name`."""
    return _Missing(name.rpartition(".")[2], (), {"__qualname__": name})


def install(package: str) -> None:
    """Give a stand-in package, once it has loaded, the names that it leaves out."""
    for path, names in NAMES.items():
        parent, _, last = path.rpartition(".")
        if path.partition(".")[0] != package:
            continue
        try:
            module = importlib.import_module(path)
        except ModuleNotFoundError:
            module = sys.modules[path] = types.ModuleType(path)
            setattr(sys.modules[parent], last, module)
        vars(module).update((name, missing(f"{path}.{name}")) for name in names.split())
