from typing import Any as _Any

import popxl as _popxl

from ipuverify._device.emulator import provide_submodules as _provide_submodules


def grad_reduce_square_add(t: _popxl.Tensor, loss_scaling: _Any) -> _popxl.Tensor:
    """The sum of the squares of t / loss_scaling, in float32."""
    return _popxl.ops.lamb_square(t) * (1 / (loss_scaling * loss_scaling))


_provide_submodules(__name__, "grad_reduce_square_add")
