# ruff: noqa: F401
from .cross_entropy_sharded_loss import cross_entropy_sharded_loss
