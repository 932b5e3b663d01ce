"""A layer ties a torch reference to the graphs that must agree with it."""

import importlib
import inspect
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch

from ipuverify._device.calling import call_with, parameters
from ipuverify._errors import UsageError, require_choice
from ipuverify._spec.free_memory import LONG, require_memory_for_module
from ipuverify._spec.names import DTYPES, FRONTENDS, PARTIALS
from ipuverify._spec.placement import Split

KINDS = ("input", "variable", "weight", "gain", "bias")
ROWS = Split("data_parallel")

_defined: dict[tuple[str, str], "Layer"] = {}


@dataclass(frozen=True)
class Operand:
    """One whole, unsharded tensor that a layer takes.

    Args:
        shape: with the rows of all data-parallel groups, one group after another.
        kind: an "input" is streamed to the replicas as `split` says. The others go whole to the
            graph's loader: a "weight" ([out, in], scaled by its fan-in), a "gain" (around 1),
            a "bias", or a "variable" (drawn like an input).
        split: where it lies. For what is not an input, this only shapes the unequal-shards data.
        dtype: where it differs from the row's.
        peak: given the largest number of the format, the largest value worth drawing.
    """

    shape: tuple[int, ...]
    kind: str = "input"
    split: Split = field(default_factory=Split)
    dtype: str | None = None
    peak: Callable[[float], float] = float

    def __post_init__(self) -> None:
        require_choice("kind", self.kind, KINDS)


@dataclass(frozen=True)
class Stage:
    """A named tensor of the graph, and how it follows from the operands and other stages.

    Args:
        name: its key in the builder's outputs.
        reference: takes operands, parameters and stages by name. Stages are as the graph gave them.
        split: where it lies.
        summed: whether its contraction is split over the layer's shards.
    """

    name: str
    reference: Callable[..., torch.Tensor]
    split: Split = ROWS
    summed: bool = False


def _parallel_mesh(data_parallel: int = 1, shards: int = 1) -> dict[str, int]:
    return {"data_parallel": data_parallel, "shards": shards}


def _sharded(shards: int = 1) -> dict[str, Any]:
    return {"shards": shards}


@dataclass(frozen=True, eq=False, repr=False)
class Layer:
    """What to compare with what. Each function here takes, by name, what it needs of a case's
    parameters, `dtype` and `frontend`; references also take operands, or `weights` for all those
    that are not inputs.

    Args:
        name: the op's name in test ids, records and the tolerance table.
        reference: plain torch; returns one tensor for each of `outputs`. With None, each stage is
            judged instead, on the inputs that it really got.
        operands: returns the `Operand` for each name.
        graphs: for each front end, its builder as "module:function".
        outputs: where each output lies; None for a variable that is read back to the host.
        dtypes: those to verify. Each target takes the ones that it has.
        partials: the matmul partials types to verify with float16.
        mesh: returns the size of each mesh axis, outermost first.
        lowering: returns keyword arguments of `compare`, such as `shards`.
        stages: inner tensors in order, by which a failure is located.
        derive: returns operands that join or replace the drawn ones, such as quantised weights.
        notes: returns further figures for the record, from the operands.
    """

    name: str
    _: KW_ONLY
    reference: Callable[..., Any] | None
    operands: Callable[..., Mapping[str, Operand]]
    graphs: Mapping[str, str]
    outputs: Mapping[str, Split | None] = field(default_factory=lambda: {"y": ROWS})
    dtypes: Sequence[str] = ("float32", "float16", "bfloat16")
    partials: Sequence[str] = ("float32",)
    mesh: Callable[..., dict[str, int]] = _parallel_mesh
    lowering: Callable[..., dict[str, Any]] = _sharded
    stages: Sequence[Stage] = ()
    derive: Callable[..., Mapping[str, torch.Tensor]] | None = None
    notes: Callable[..., Mapping[str, float]] | None = None
    source: str = field(init=False)

    def __post_init__(self) -> None:
        for frontend in self.graphs:
            require_choice("a front end", frontend, (*FRONTENDS["emulator"], *FRONTENDS["torch"]))
        for dtype in self.dtypes:
            require_choice("a dtype", dtype, DTYPES)
        for partials in self.partials:
            require_choice("a partials type", partials, PARTIALS)
        if self.reference is None and not self.stages:
            raise UsageError(f"the layer {self.name!r} has neither a reference nor stages")
        object.__setattr__(self, "source", _caller())
        _defined[self.name, self.source] = self

    def __repr__(self) -> str:
        return f"Layer({self.name!r})"

    @classmethod
    def from_module(
        cls, name: str, module: Callable[..., torch.nn.Module], *, graph: str, **options: Any
    ) -> Self:
        """A layer whose reference is a torch module that maps `x` of [tokens, hidden] to `y`.

        `module` makes it from a case's parameters. Its weights are drawn anew for each case, and
        reach the loader of the popxl builder `graph` under their `named_parameters` names. Its
        buffers keep their values, and take the row's dtype.
        """

        latest: dict[str, torch.nn.Module] = {}

        def instance(values: Mapping[str, Any]) -> torch.nn.Module:
            given = {key: values[key] for key in parameters(module) if key in values}
            if repr(given) not in latest:
                if any(isinstance(value, int) and value > LONG for value in given.values()):
                    require_memory_for_module(lambda: call_with(module, given), name)
                latest.clear()
                latest[repr(given)] = call_with(module, given).eval()
            return latest[repr(given)]

        def operands(**values: Any) -> dict[str, Operand]:
            return {"x": call_with(token_rows, values)} | {
                key: Operand(tuple(weight.shape), _kind_of(key, weight))
                for key, weight in instance(values).named_parameters()
            }

        def reference(x: torch.Tensor, weights: dict[str, torch.Tensor], **values: Any) -> Any:
            buffers = instance(values).named_buffers()
            cast = {key: each.to(x.dtype) for key, each in buffers if each.is_floating_point()}
            return torch.func.functional_call(instance(values), cast | weights, (x,))

        options.setdefault("partials", ("float32", "float16"))
        return cls(name, reference=reference, operands=operands, graphs={"popxl": graph}, **options)


def token_rows(
    tokens: int, hidden: int, data_parallel: int = 1, peak: Callable[[float], float] = float
) -> Operand:
    """The usual input: each data-parallel group has `tokens` rows of its own."""
    return Operand((data_parallel * tokens, hidden), split=ROWS, peak=peak)


def _kind_of(name: str, parameter: torch.Tensor) -> str:
    return "weight" if parameter.ndim > 1 else "bias" if name.endswith("bias") else "gain"


def _caller() -> str:
    """What has to be run to define the layer again: one of our modules, or the user's file."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    maker = next(f for f in frames if f.f_globals.get("__name__") not in (__name__, "dataclasses"))
    if maker.f_globals.get("__name__", "").startswith("ipuverify._layers."):
        return "ipuverify"
    # A helper function may make the layer for the file that is being imported.
    imported = next((f for f in frames if f.f_code.co_name == "<module>"), maker)
    scope = (maker if imported.f_globals.get("__name__") == "__main__" else imported).f_globals
    return Path(os.path.relpath(scope.get("__file__", "<stdin>"))).as_posix()


def find_layer(name: str, source: str) -> Layer:
    """The layer that a record or a failure file names. A user's file is run to define it."""
    if source == "ipuverify":
        importlib.import_module("ipuverify._layers").load_all()
    elif (name, source) not in _defined:
        path = Path(source)
        if path.suffix != ".py" or not path.resolve().is_relative_to(Path.cwd()):
            raise UsageError(f"the layer {name!r} is defined in {source}, outside this folder")
        if not path.is_file():
            raise UsageError(f"the layer {name!r} needs {source}; run from its project's folder")
        sys.path[:0] = [str(path.resolve().parent), str(Path.cwd())]
        runpy.run_path(source)
    if (name, source) not in _defined:
        raise UsageError(f"{source} defines no layer called {name!r}")
    return _defined[name, source]
