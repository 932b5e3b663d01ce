"""An allowance is one way in which a correct result may err, beyond a plain rounding.

Each is a function whose docstring gives the formula and then the reason. It returns None where it
does not apply. tests/budget/test_allowances.py switches each one off, and shows a correct result
that then fails.
"""

from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Allowance(Generic[P, T]):
    def __init__(self, formula: Callable[P, T | None]) -> None:
        self.formula, self.__doc__ = formula, formula.__doc__

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T | None:
        return self.formula(*args, **kwargs)


ALLOWANCES: dict[str, Allowance[..., object]] = {}


def allowance(formula: Callable[P, T | None]) -> Allowance[P, T]:
    """Registers a function under its name."""
    made = Allowance(formula)
    ALLOWANCES[formula.__name__] = made  # type: ignore[assignment]
    return made
