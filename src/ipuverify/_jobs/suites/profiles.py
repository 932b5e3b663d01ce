"""How much effort a run makes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Profile:
    """`examples` cases are drawn for each row of each test.

    The built-in layers get `cross_checks` on the `torch` target, whose rows check our references
    and budgets, and no graph of the SDK.
    Where every shape costs a compile, `shapes` are drawn instead, and each is given `inputs` sets
    of data. Long enumerations stop at `replicas`. A `seed` of None means a fresh one for each run.
    """

    examples: int
    cross_checks: int
    shapes: int
    inputs: int
    replicas: int
    seed: int | None


PROFILES = {
    "quick": Profile(examples=30, cross_checks=15, shapes=2, inputs=7, replicas=16, seed=0),
    "nightly": Profile(examples=300, cross_checks=300, shapes=5, inputs=28, replicas=64, seed=None),
}
