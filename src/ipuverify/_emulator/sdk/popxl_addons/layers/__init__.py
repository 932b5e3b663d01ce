from ._layers import GroupNorm, LayerNorm, Linear

__all__ = ["GroupNorm", "LayerNorm", "Linear"]
