"""Compiling: what the SDK refuses at that point, and the order in which ops run."""

from __future__ import annotations

import random
from typing import Iterable, Sequence

from ipuverify._emulator import SdkError

from ._recording import Node
from .graph import Graph

_STATEFUL = ("host_load", "host_store", "remote_load", "remote_store")


def predecessors(node: Node) -> Iterable[Node]:
    yield from node.after
    yield from (t._producer for t in node.inputs if t._producer is not None)


def order_matters(nodes: Sequence[Node]) -> bool:
    """Whether two ops might touch the same memory, stream or buffer."""
    touched = [
        n.attributes.get("stream") or n.attributes["buffer"] for n in nodes if n.op in _STATEFUL
    ]
    return len(set(touched)) < len(touched) or any(n.modifies or n.graphs for n in nodes)


def shuffled(nodes: Sequence[Node], seed: int) -> list[Node]:
    """One of the orders that the data and `in_sequence` allow."""
    waiting = dict.fromkeys(nodes, 0)
    followers: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for before in predecessors(node):
            if before in followers:
                followers[before].append(node)
                waiting[node] += 1
    rng = random.Random(seed)
    ready = [node for node in nodes if not waiting[node]]
    order = []
    while ready:
        order.append(ready.pop(rng.randrange(len(ready))))
        for node in followers[order[-1]]:
            waiting[node] -= 1
            if not waiting[node]:
                ready.append(node)
    return order


def apply_identity_patterns(graph: Graph) -> None:
    """Turn addons' all-reduces of identical inputs into the identities that they stand for."""
    for node in graph._nodes:
        if node.attributes.get("skip"):
            node.op, node.attributes = "identity", {}


def check(graph: Graph) -> None:
    """Refuse what the SDK cannot compile."""
    for node in graph._nodes:
        if node.attributes.get("skip"):
            raise SdkError(
                f"The all-reduce of identical inputs {node.inputs[0]} should have been replaced by "
                "an identity: call popxl_addons.patterns.apply_pre_alias_patterns(ir) first"
            )
