"""What the SDK calls an op's output.

Programs depend on it: `NamedTensors.tensors` sorts by name, so a tensor that is named after its
input keeps that input's place.
"""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from . import dtypes
from .tensor import Tensor

# `{t}` is the first input's name, and `{dtype}` the output's type. Any other op gives `{op}_out`.
_NAMES = {
    "accumulate": "accumulate__{t}",
    "accumulate_mean": "accumulate_mean__{t}",
    "accumulate_square": "accumulate_square__{t}",
    "adam_updater": "Updater",
    "all_gather": "{t}_all_gathered",
    "all_gather_strided": "replicated_all_gather_strided_out",
    "all_reduce": "{t}_all_reduce",
    "all_reduce_tp": "replicated_all_reduce_TP_out",
    "cast": "{t}_{dtype}",
    "copy_var_update": "updated__{t}",
    "derive_seed": "modified_seed",
    "logical_and": "and_out",
    "logical_not": "not_out",
    "logical_or": "or_out",
    "moving_average": "accumulate_moving_avg__{t}",
    "moving_average_square": "accumulate_moving_avg_square__{t}",
    "pow2scale_cast_from_fp8": "{t}_{dtype}",
    "pow2scale_cast_to_fp8": "{t}_{dtype}",
    "reduce_scatter": "{t}_reduce_scattered",
    "reduce_scatter_strided": "replicated_reduce_scatter_strided_out",
    "reshape": "{t}_reshaped",
    "rotary": "t_rotated",
    "scale": "accumulator_scale__{t}",
    "transpose": "{t}_T",
}
_NAMES_IN_PLACE = {
    "add": "add_lhs_inplace_out",
    "dynamic_update": "dynamicupdateinplace_out",
    "scaled_add": "scaled_add__{t}",
    **{op: f"{op}_inplace_out" for op in "exp gelu geluerf increment_mod relu swish".split()},
}


def output_name(
    op: str, inputs: Sequence[Tensor], in_place: bool, attributes: Mapping[str, Any]
) -> str:
    pattern = (in_place and _NAMES_IN_PLACE.get(op)) or _NAMES.get(op)
    if pattern is None:
        return f"{op}_out"
    dtype = dtypes._NP_TO_POPXL[attributes["dtype"]].name if "dtype" in attributes else None
    return pattern.format(t=inputs[0].name, dtype=dtype)
