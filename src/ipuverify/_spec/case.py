"""What is verified, as plain data: a row of the report, and one case within it."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from ipuverify._budget import Limits, Tolerances
from ipuverify._device.calling import call_with
from ipuverify._errors import require_choice
from ipuverify._spec.data import DISTRIBUTIONS
from ipuverify._spec.layer import Layer, find_layer
from ipuverify._targets import FRONTENDS


@dataclass(frozen=True)
class Case:
    """The sizes and the data of one comparison.

    Args:
        params: plain values that the layer's reference and graph take by name.
        distribution: how the data is drawn.
        seed: picks the data, and on the emulator the order of sums.
        rounding: "nearest" or "stochastic". Targets without stochastic rounding ignore it.
    """

    params: Mapping[str, Any]
    distribution: str = "normal"
    seed: int = 0
    rounding: str = "nearest"

    def __post_init__(self) -> None:
        if self.distribution != "checkpoint":
            require_choice("distribution", self.distribution, DISTRIBUTIONS)
        require_choice("rounding", self.rounding, ("nearest", "stochastic"))

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, entry: Mapping[str, Any]) -> Self:
        return cls(entry["params"], entry["distribution"], entry["seed"], entry["rounding"])


@dataclass(frozen=True)
class Row:
    """A layer on one front end and target, at one precision."""

    layer: Layer
    frontend: str = "popxl"
    dtype: str = "float32"
    partials: str = "float32"
    target: str = "emulator"

    @property
    def id(self) -> str:
        partials = "-half_partials" if self.partials == "float16" else ""
        return f"{self.layer.name}-{self.frontend}-{self.dtype}{partials}-{self.target}"

    def values(self, case: Case) -> dict[str, Any]:
        """The plain values that a layer's functions may ask for by name."""
        return {"frontend": self.frontend, "dtype": self.dtype, **case.params}

    def mesh(self, case: Case) -> dict[str, int]:
        return call_with(self.layer.mesh, self.values(case))

    def limits(self, tolerances: Tolerances) -> Limits:
        return tolerances.limits(
            op=self.layer.name, dtype=self.dtype, partials=self.partials, target=self.target
        )

    def case_id(self, case: Case) -> str:
        params = "-".join(f"{name}={value}" for name, value in case.params.items())
        rounding = "stochastic" if case.rounding == "stochastic" else ""
        parts = (self.id, params.replace(" ", ""), case.distribution, rounding, f"seed={case.seed}")
        return "-".join(filter(None, parts))

    def as_dict(self) -> dict[str, Any]:
        return {
            "op": self.layer.name,
            "source": self.layer.source,
            "frontend": self.frontend,
            "dtype": self.dtype,
            "partials": self.partials,
            "target": self.target,
        }

    @classmethod
    def from_dict(cls, entry: Mapping[str, Any]) -> Self:
        layer = find_layer(entry["op"], entry["source"])
        return cls(layer, entry["frontend"], entry["dtype"], entry["partials"], entry["target"])


def rows_of(layer: Layer, target: str) -> Iterator[Row]:
    on_ipu = target != "torch"
    for frontend in (name for name in FRONTENDS[target] if name in layer.graphs):
        for dtype in layer.dtypes:
            if on_ipu and dtype == "bfloat16":
                continue
            for partials in layer.partials if on_ipu and dtype == "float16" else ["float32"]:
                yield Row(layer, frontend, dtype, partials, target)
