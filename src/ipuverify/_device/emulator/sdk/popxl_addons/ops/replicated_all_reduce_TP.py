"""The all-reduces of tensor parallelism. The plain one sums in the backward pass too."""

from ipuverify._device.emulator import provide_submodules as _provide_submodules

from ._all_reduce import all_reduce as _all_reduce

replicated_all_reduce = _all_reduce(("add",))
replicated_all_reduce_identical_inputs = _all_reduce(("add",), skip=True)
replicated_all_reduce_identical_grad_inputs = _all_reduce(("add",), skip_backward=True)


_provide_submodules(__name__, "replicated_all_reduce_TP")
