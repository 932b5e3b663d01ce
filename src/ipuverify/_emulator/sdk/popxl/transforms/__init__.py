"""Graph transforms."""

# ruff: noqa: F401
from ._hints import decompose_sum, io_tile_exchange, merge_exchange
from .autodiff import ExpectedConnection, ExpectedConnectionType, GradGraphInfo, autodiff
