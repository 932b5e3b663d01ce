"""Replica groupings, from their definition. An assignment lists the group of each replica."""

from collections.abc import Iterator, Sequence
from itertools import combinations


def assignment(replicas: int, stride: int, group_size: int) -> list[int]:
    """Each group starts at the first free replica, and takes every `stride`-th from there."""
    groups: dict[int, int] = {}
    for group in range(replicas // group_size):
        first = min(set(range(replicas)) - groups.keys())
        groups |= {first + member * stride: group for member in range(group_size)}
    return [groups[replica] for replica in range(replicas)]


def transpose(groups: Sequence[int]) -> list[int]:
    """Groups the first members of all groups, then the second members, and so on."""
    return [groups[:replica].count(group) for replica, group in enumerate(groups)]


def every_grouping(most_replicas: int) -> Iterator[dict[str, int]]:
    """Every valid stride and group size. A group of one has no stride to speak of."""
    for replicas in range(1, most_replicas + 1):
        for group_size in divisors(replicas):
            for stride in divisors(replicas // group_size) if group_size > 1 else [1]:
                yield {"replicas": replicas, "stride": stride, "group_size": group_size}


def every_assignment(replicas: int, group_size: int) -> Iterator[list[int]]:
    """Every way to form equal groups, numbered in order of their first members."""
    if replicas == 0:
        yield []
        return
    for others in combinations(range(1, replicas), group_size - 1):
        for rest in map(iter, every_assignment(replicas - group_size, group_size)):
            yield [0 if replica in (0, *others) else 1 + next(rest) for replica in range(replicas)]


def divisors(number: int) -> list[int]:
    return [candidate for candidate in range(1, number + 1) if number % candidate == 0]
