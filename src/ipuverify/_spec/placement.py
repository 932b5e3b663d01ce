"""How a whole tensor lies on the replicas.

Replicas form a mesh: named axes with sizes, the last one varying fastest in the replica number.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from ipuverify._errors import UsageError

Mesh = Mapping[str, int]


@dataclass(frozen=True, init=False)
class Split:
    """For each leading dimension of a tensor, the mesh axis or axes that cut it, or None.

    Replicas along the other mesh axes hold copies. `Split("data_parallel", "shards")` cuts rows
    over the data-parallel groups and columns over the shards. The first `stacked` dimensions are
    cut into single entries, and a replica's piece lacks them.
    """

    axes: tuple[tuple[str, ...], ...]
    stacked: int

    def __init__(self, *axes: str | tuple[str, ...] | None, stacked: int = 0) -> None:
        names = tuple((axis,) if isinstance(axis, str) else axis or () for axis in axes)
        object.__setattr__(self, "axes", names)
        object.__setattr__(self, "stacked", stacked)


def pieces(split: Split, mesh: Mesh) -> list[int]:
    """Into how many pieces each leading dimension is cut."""
    named = [name for names in split.axes for name in names]
    for name in named:
        if name not in mesh:
            raise UsageError(f"a Split names {name!r}, but the mesh has only {', '.join(mesh)}")
        if named.count(name) > 1:
            raise UsageError(f"a Split names {name!r} twice")
    return [math.prod(mesh[name] for name in names) for names in split.axes]


def _factors(split: Split, rank: int) -> list[str | int]:
    """A tensor's dimensions once each is factored into its mesh axes and its local part."""
    if len(split.axes) > rank:
        raise UsageError(f"a Split cuts {len(split.axes)} dimensions, but the tensor has {rank}")
    axes = (*split.axes, *[()] * rank)[:rank]
    factors: list[str | int] = []
    for dim, names in enumerate(axes):
        factors += [*names, dim]
    return factors


def scatter(whole: torch.Tensor, split: Split, mesh: Mesh) -> torch.Tensor:
    """Returns each replica's piece, stacked along a new first dimension, in new memory."""
    local, factors = list(whole.shape), _factors(split, whole.ndim)
    for dim, count in enumerate(pieces(split, mesh)):
        if local[dim] % count:
            raise UsageError(f"{count} replicas do not divide a dimension of {local[dim]}")
        local[dim] //= count
        if dim < split.stacked and local[dim] > 1:
            raise UsageError(
                f"a stacked dimension must have one entry for each of its {count} pieces"
            )
    cut = len(factors)
    factors += [name for name in mesh if name not in factors]
    sizes = [mesh[f] if isinstance(f, str) else local[f] for f in factors]
    spread = whole.reshape(sizes[:cut] + [1] * (len(sizes) - cut)).expand(sizes)
    ordered = spread.permute([factors.index(f) for f in (*mesh, *range(whole.ndim))])
    fresh = ordered.clone(memory_format=torch.contiguous_format)
    return fresh.view(math.prod(mesh.values()), *local[split.stacked :])


def gather(replicas: torch.Tensor, split: Split, mesh: Mesh) -> torch.Tensor:
    """Undoes `scatter`, and returns every copy of the whole tensor along a first dimension."""
    local = [1] * split.stacked + list(replicas.shape[1:])
    counts = pieces(split, mesh) + [1] * len(local)
    factors = _factors(split, len(local))
    copies = [name for name in mesh if name not in factors]
    have: list[str | int] = [*mesh, *range(len(local))]
    ordered = replicas.reshape(*mesh.values(), *local).permute(
        [have.index(factor) for factor in (*copies, *factors)]
    )
    whole = [size * count for size, count in zip(local, counts, strict=False)]
    return ordered.reshape(math.prod(mesh[name] for name in copies), *whole)


def owners(replicas: torch.Tensor, split: Split, mesh: Mesh) -> torch.Tensor:
    """For each element of `gather(replicas, ...)`, the replica that it came from."""
    numbers = torch.arange(len(replicas), dtype=torch.int16)
    return gather(numbers.view(-1, *[1] * (replicas.ndim - 1)).expand(replicas.shape), split, mesh)
