# Annotations are evaluated here, since that is how popxl recognises TensorByRef.
from functools import partial
from typing import Any, Optional

import numpy as np
import popxl
from popxl import ops
from popxl.ops import var_updates

from ..module import Module


class AdamOptimizerStep(Module):
    """One step of AdamW on `var`, in place. The state of a shard is sharded like it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    @popxl.in_sequence()
    def build(
        self,
        var: popxl.TensorByRef,
        grad: popxl.Tensor,
        replica_grouping: Optional[popxl.ReplicaGrouping] = None,
        *,
        lr: Any,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        eps: Any = 1e-5,
        weight_decay: Any = 1e-2,
        first_order_dtype: popxl.dtype = popxl.float16,
        bias_correction: bool = True,
        loss_scaling: Any = 1,
        global_norm: Optional[popxl.Tensor] = None,
        global_norm_max: Any = None,
    ) -> None:
        scale = 1 / loss_scaling
        if global_norm is not None:
            assert global_norm_max is not None, "global_norm needs global_norm_max"
            limit = global_norm._ensure_tensor(global_norm_max, popxl.float32)
            scale = scale * limit / ops.maximum(global_norm, limit)
        if scale != 1:
            grad = ops.cast(grad, popxl.float32) * scale
        whole = var.meta_shape or var.shape
        shards = int(np.prod(whole)) // var.nelms
        first, second = (
            self.add_replica_sharded_variable_input(
                name, partial(np.zeros, whole), dtype, True, replica_grouping, shards
            )
            for name, dtype in (("first_order", first_order_dtype), ("second_order", popxl.float32))
        )
        var_updates.accumulate_moving_average_(first, grad, beta1)
        var_updates.accumulate_moving_average_square_(second, grad, beta2)
        step = None
        if bias_correction:
            step = self.add_variable_input("step", partial(np.zeros, ()), popxl.float32, True)
        update = var_updates.adam_updater(first, second, var, step, weight_decay, beta1, beta2, eps)
        ops.scaled_add_(var, update, b=-lr)
