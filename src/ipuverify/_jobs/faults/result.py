"""What came of trying one change, as plain data."""

from collections import Counter
from dataclasses import dataclass, field

# The usual ways of judging a result, which `rules` implements.
RULES = ("assert_close", "decimals", "twice torch")


@dataclass
class Trial:
    """What came of a change. A fault must be "caught", and a variant must have "passed".

    The other results are "missed" and "false alarm"; "no effect", if no case's result changed;
    "crashed"; and "unsound", if the failing case fails without the change as well.
    """

    name: str
    correct: bool
    result: str = "no effect"
    cases: int = 0
    # The check that came nearest its limit or went furthest over it, and by what factor.
    check: str = ""
    margin: float = 0.0
    # The case that failed or crashed, and in what words.
    case: str = ""
    message: str = ""
    stage: str | None = None
    expected_stage: str | None = None
    symptoms: list[str] = field(default_factory=list)
    # For each usual rule, in how many cases it rejected the changed result.
    rejected: Counter[str] = field(default_factory=Counter)
    # The usual rules that told a faulty result from the right one, in at least one case.
    told_apart: set[str] = field(default_factory=set)

    @property
    def ok(self) -> bool:
        return self.result == ("passed" if self.correct else "caught")
