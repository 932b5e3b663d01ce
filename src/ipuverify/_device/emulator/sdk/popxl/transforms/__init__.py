"""Graph transforms."""

# ruff: noqa: F401
from ipuverify._device.emulator import provide_submodules as _provide_submodules

from ._hints import decompose_sum, io_tile_exchange, merge_exchange
from .autodiff import ExpectedConnection, ExpectedConnectionType, GradGraphInfo, autodiff

_provide_submodules(__name__, "decompose_sum", "merge_exchange")
