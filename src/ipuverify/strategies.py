"""Hypothesis strategies for the cases that the `verify` fixture takes."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from hypothesis import strategies as st

from ipuverify._errors import UsageError, require_choice
from ipuverify._spec.case import Case
from ipuverify._spec.data import DISTRIBUTIONS, USUAL_DISTRIBUTIONS
from ipuverify.references import groupings as definitions

__all__ = [
    "cases",
    "divisors",
    "epsilons",
    "groupings",
    "meshes",
    "multiples",
    "shapes",
    "sizes",
    "sometimes",
    "widths",
]


def cases(
    *groups: st.SearchStrategy[Mapping[str, Any]],
    distributions: Sequence[str] = USUAL_DISTRIBUTIONS,
    stochastic: bool = True,
    **params: Any,
) -> st.SearchStrategy[Case]:
    """Cases with the given parameters, a named distribution and a seed.

    Args:
        groups: strategies for several parameters at once, such as `meshes()`.
        distributions: those to draw from.
        stochastic: whether one case in four asks for stochastic rounding.
        params: for each parameter a value, a strategy, or a function that is given the
            parameters drawn so far and returns a strategy, as `multiples` does.
    """
    if isinstance(distributions, str) or not distributions:
        raise UsageError(f"distributions must be a list of names, not {distributions!r}")
    for name in distributions:
        require_choice("a distribution", name, DISTRIBUTIONS)
    data = st.sampled_from(distributions)
    roundings = st.sampled_from(["nearest"] * 3 + ["stochastic"] * stochastic)

    @st.composite
    def case(draw: st.DrawFn) -> Case:
        drawn: dict[str, Any] = {}
        for group in groups:
            drawn.update(draw(group))
        for name, source in params.items():
            value = source(drawn) if callable(source) else source
            drawn[name] = draw(value) if isinstance(value, st.SearchStrategy) else value
        return Case(drawn, draw(data), draw(st.integers(0, 99)), draw(roundings))

    return case()


def sizes(largest: int) -> st.SearchStrategy[int]:
    """1 to `largest`, evenly."""
    _require_size(largest)
    # Hypothesis mixes constants from whichever modules are loaded into ranges that pass 100,
    # which would make a seed mean different cases in different runs.
    if largest < 100:
        return st.integers(1, largest)
    digits = st.tuples(sizes(-(-largest // 64)), sizes(64))
    return digits.map(lambda pair: ((pair[0] - 1) * 64 + pair[1] - 1) % largest + 1)


def widths(usual: int = 96, long: int = 1024) -> st.SearchStrategy[int]:
    """Lengths of a reduction: 1 to `usual`. One in eight is at most 8, and one `long` or more."""

    def width(kind: int, size: int) -> int:
        return {1: (size - 1) % 8 + 1, 8: long + size - 1}.get(kind, size)

    return st.builds(width, sizes(8), sizes(usual))


def sometimes(name: str, *, otherwise: st.SearchStrategy[int]) -> Any:
    """For `cases`: one time in eight the named parameter's value, which makes a matrix square."""

    def strategy(drawn: Mapping[str, Any]) -> st.SearchStrategy[int]:
        same = _earlier(drawn, name)
        return st.builds(lambda pick, other: same if pick == 8 else other, sizes(8), otherwise)

    return strategy


def multiples(*names: str, of: st.SearchStrategy[int] | None = None) -> Any:
    """For `cases`: a width drawn from `of`, rounded up so that the named parameters divide it."""
    source = widths() if of is None else of

    def strategy(drawn: Mapping[str, Any]) -> st.SearchStrategy[int]:
        step = math.prod(_earlier(drawn, name) for name in names)
        return source.map(lambda width: -(-width // step) * step)

    return strategy


def divisors(name: str) -> Any:
    """For `cases`: a divisor of the named parameter, such as a sharding factor of a group size."""
    return lambda drawn: st.sampled_from(definitions.divisors(_earlier(drawn, name)))


def shapes(rank: int = 3, length: int = 7, long: int = 0) -> st.SearchStrategy[list[int]]:
    """Up to `rank` dimensions of up to `length`, so that few group sizes divide them.

    With `long`, some are vectors of up to that length, for code that works in chunks.
    """

    def of_kind(kind: int) -> st.SearchStrategy[list[int]]:
        lengths = [sizes(length)] * kind if kind <= rank else [sizes(long)]
        return st.tuples(*lengths).map(list)

    return sizes(rank + bool(long)).flatmap(of_kind)


def _require_size(size: int) -> int:
    if not isinstance(size, int) or size < 1:
        raise UsageError(f"a size must be a whole number from 1 up, not {size!r}")
    return size


def _earlier(drawn: Mapping[str, Any], name: str) -> int:
    if name not in drawn:
        raise UsageError(f"{name!r} must be drawn before the parameter that depends on it")
    return drawn[name]


def _fewest_first(options: list[tuple[int, dict[str, int]]]) -> st.SearchStrategy[dict[str, int]]:
    """Draws among (replica count, parameters), and shrinks towards fewer replicas."""
    options.sort(key=lambda option: option[0])
    return sizes(len(options)).map(lambda number: options[number - 1][1])


def meshes(**largest: int) -> st.SearchStrategy[dict[str, int]]:
    """A size for each mesh axis. By default, `data_parallel` 1 to 4 by `shards` 1 to 16."""
    largest = largest or {"data_parallel": 4, "shards": 16}
    grid = itertools.product(*(range(1, _require_size(size) + 1) for size in largest.values()))
    return _fewest_first(
        [(math.prod(axes), dict(zip(largest, axes, strict=True))) for axes in grid]
    )


def groupings(replicas: int = 64, group_size: int = 16) -> st.SearchStrategy[dict[str, int]]:
    """Valid values of `replicas`, `stride` and `group_size`, up to the given limits."""
    every = definitions.every_grouping(replicas)
    return _fewest_first(
        [(each["replicas"], each) for each in every if each["group_size"] <= group_size]
    )


def epsilons() -> st.SearchStrategy[float]:
    """The usual values of a norm's epsilon, and one on either side."""
    return st.sampled_from([1e-5, 1e-6, 1e-3, 1e-8])
