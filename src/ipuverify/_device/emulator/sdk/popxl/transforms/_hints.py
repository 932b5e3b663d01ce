"""Transforms that change an IPU's speed and memory use, and no value."""

from __future__ import annotations

import contextlib
from typing import Iterator

from ..context import in_sequence, io_tiles
from ..graph import Graph


@contextlib.contextmanager
def merge_exchange() -> Iterator[None]:
    yield


@contextlib.contextmanager
def io_tile_exchange(verify_overlap: bool = True) -> Iterator[None]:
    with io_tiles(), in_sequence(False):
        yield


def decompose_sum(graph: Graph) -> Graph:
    """Gradients are already summed pair by pair here."""
    return graph
