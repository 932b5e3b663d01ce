from __future__ import annotations

import popxl
from popxl.tensor import _keep_loaded


def seed_variable(
    seed: int, replica_grouping: popxl.ReplicaGrouping | None = None
) -> tuple[popxl.Tensor, popxl.Tensor]:
    """A remote variable with a seed for each group, and the tensor that holds it on the chip."""
    grouping = replica_grouping or popxl.gir().replica_grouping(group_size=1)
    seeds = popxl.create_seeds(seed, replicas=grouping.num_groups)
    buffer = popxl.remote_buffer((2,), popxl.uint32)
    variable = popxl.remote_variable(seeds, buffer, name="random_seed", replica_grouping=grouping)
    return variable, _keep_loaded(buffer, "random_seed_h2d")
