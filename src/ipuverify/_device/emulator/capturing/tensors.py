"""What a capture says of each tensor and each run, and how that is written as JSON."""

from __future__ import annotations

import dataclasses
import enum
from dataclasses import dataclass
from typing import Any, Mapping, NamedTuple


class TensorRole(enum.Enum):
    COMPUTED = "computed"
    VARIABLE = "variable"  # as the host wrote it
    CONSTANT = "constant"
    INPUT = "input"  # loaded from a host stream
    RESULT = "result"  # stored to a host stream, or a variable as a run that changed it left it
    EARLIER = "earlier"  # there before the capture began, like an unwritten buffer's zeros


class SourceLine(NamedTuple):
    file: str
    line: int
    function: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class PathStep(NamedTuple):
    """A name scope or a called graph. `turn` counts a loop's passes, or a graph's calls."""

    name: str
    turn: int | None = None

    def __str__(self) -> str:
        return self.name if self.turn is None else f"{self.name}[{self.turn}]"


class StoredRow(NamedTuple):
    """Where one replica's array lies, and figures that do not depend on its elements' order.

    The figures cover the finite elements. Arrays with the same bytes have the same `offset`.
    """

    offset: int
    abs_sum: float
    square_sum: float
    largest: float
    nonzero: int
    not_finite: int


@dataclass(frozen=True)
class CapturedRun:
    """One run of a session, with the settings that decide its rounding."""

    replicas: int = 1
    partials: str = "float32"  # the narrowest of any matmul; each has its own as an attribute
    stochastic_rounding: bool = False
    stable_norm: bool = False
    hardware: bool = True  # False for the arithmetic of the IPU Model and the CPU device
    seed: int | None = None


@dataclass(frozen=True)
class TensorOrigin:
    """How a tensor came to be."""

    op: str  # such as "matmul", "remote_load", "variable" or "host_store"
    name: str
    role: TensorRole = TensorRole.COMPUTED
    inputs: tuple[int, ...] = ()  # ids, in the op's order
    sources: tuple[SourceLine, ...] = ()  # the user's line, then its callers
    path: tuple[PathStep, ...] = ()  # outermost first
    output: int = 0  # which of the op's outputs this is
    exact: bool = False  # the op only moves or selects values
    gradient: bool = False  # autodiff made the op, and `sources` are those of its forward op
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # as JSON holds them

    @property
    def source(self) -> SourceLine | None:
        return self.sources[0] if self.sources else None

    @property
    def module(self) -> str:
        return "/".join(map(str, self.path))


@dataclass(frozen=True, eq=False)
class CapturedTensor:
    """A tensor on every replica: replica r holds `rows[row_of[r]]`. No two rows are the same."""

    id: int  # its place in the capture; inputs come before their users
    run: int
    origin: TensorOrigin
    shape: tuple[int, ...]  # on one replica
    dtype: str
    rows: tuple[StoredRow, ...]
    row_of: tuple[int, ...]
    part: int = 0  # which process wrote it

    def to_json(self) -> dict[str, Any]:
        origin = {**vars(self.origin), "role": self.origin.role.value}
        layout = {name: getattr(self, name) for name in ("shape", "dtype", "rows", "row_of")}
        return {"origin": origin, **layout}

    @classmethod
    def from_json(
        cls, data: dict[str, Any], *, id: int, run: int, part: int, first_id: int
    ) -> CapturedTensor:
        """Each process counts from 0, so `first_id` is added to the ids of the inputs."""
        origin = data["origin"]
        origin.update(
            role=TensorRole(origin["role"]),
            inputs=tuple(first_id + number for number in origin["inputs"]),
            sources=tuple(SourceLine(*line) for line in origin["sources"]),
            path=tuple(PathStep(*step) for step in origin["path"]),
        )
        rows = tuple(StoredRow(*row) for row in data["rows"])
        shape, row_of = tuple(data["shape"]), tuple(data["row_of"])
        return cls(id, run, TensorOrigin(**origin), shape, data["dtype"], rows, row_of, part)
