from __future__ import annotations

from typing import Any, Mapping


def _gradient_infos(*maps: Mapping[Any, Any] | None) -> dict[Any, Any]:
    """Merge maps from forward to gradient graphs, unwrapping addons' own graph types."""
    return {
        getattr(forward, "graph", forward): getattr(gradient, "grad_graph_info", gradient)
        for pairs in maps
        for forward, gradient in (pairs or {}).items()
    }
