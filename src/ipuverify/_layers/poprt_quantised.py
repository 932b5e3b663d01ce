"""int4 and fp8: the encodings, the products and the MLP.

A graph is held to the exact result for the quantised operands. How far that lies from the result
for the original ones is no fault of the graph's, and is recorded apart, as `quantisation_error`.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from ipuverify._layer import ROWS, Layer, Operand, Stage, token_rows
from ipuverify._layers.mlp import COLUMNS, PER_SHARD, mlp_operands, mlp_weights, partial_sums
from ipuverify.references.mlp import gated_mlp
from ipuverify.references.poprt import from_fp8, int4_to_half, quantise_int4, to_fp8

Tensors = dict[str, Tensor]
_OPS, _LAYERS = "ipuverify._graphs.poprt.ops", "ipuverify._graphs.poprt.layers"
_POPXL = "ipuverify._graphs.fp8"
_HALF, _BOTH_PARTIALS = ("float16",), ("float32", "float16")
_PROJECTIONS = ("gate", "up", "down")


def _quantisation_error(quantised: Tensor, original: Tensor) -> dict[str, float]:
    """The RMS of the difference, as a share of the original's."""
    size = original.norm().clamp(min=torch.finfo(original.dtype).tiny)
    return {"quantisation_error": float((quantised - original).norm() / size)}


def _int4_operands(rows: int, columns: int, axis: int) -> dict[str, Operand]:
    return {
        "packed": Operand((rows, columns), dtype="int8"),
        "scale": Operand((rows if axis else columns,), peak=lambda top: top / 16),
    }


def _every_byte(packed: Tensor, every_code: bool = False) -> Tensors:
    counted = torch.arange(packed.numel()).to(torch.int8).view(packed.shape)
    return {"packed": counted} if every_code else {}


INT4_TO_HALF = Layer(
    "int4_to_half",
    reference=int4_to_half,
    operands=_int4_operands,
    graphs={"poprt": f"{_OPS}:int4_to_half"},
    dtypes=_HALF,
    derive=_every_byte,
)


def _fp8_cast(x: Tensor, fp8_format: str, scale: int, frontend: str) -> Tensor:
    """popxl cannot read fp8 as bytes, so its graph gives each code's value."""
    codes = to_fp8(x, fp8_format, scale)
    return codes if frontend == "poprt" else from_fp8(codes, fp8_format, scale, torch.float32)


FP8_CAST = Layer(
    "fp8_cast",
    reference=_fp8_cast,
    operands=lambda: {"x": Operand((256, 256))},
    graphs={"popxl": f"{_POPXL}:fp8_cast", "poprt": f"{_OPS}:fp8_cast"},
    dtypes=_HALF,
    derive=lambda: {"x": torch.arange(2**16).to(torch.int16).view(torch.float16).view(256, 256)},
)


def _matmul_operands(
    tokens: int, hidden: int, columns: int, x_scale: int = 0, data_parallel: int = 1
) -> dict[str, Operand]:
    # The largest number of F143 is 240.
    x = token_rows(tokens, hidden, data_parallel, peak=lambda top: 240 * 2.0**x_scale)
    return {"x": x, "w": Operand((columns, hidden), "weight")}


def _matmul_codes(
    x: Tensor, w: Tensor, w_format: str, w_scale: int, x_format: str = "half", x_scale: int = 0
) -> Tensors:
    """The graph casts x by itself. Its codes are for the reference."""
    codes = {"w_codes": to_fp8(w, w_format, w_scale)}
    return codes if x_format == "half" else codes | {"x_codes": to_fp8(x, x_format, x_scale)}


def _fp8_matmul(
    x: Tensor,
    weights: Tensors,
    w_format: str,
    w_scale: int,
    x_format: str = "half",
    x_scale: int = 0,
) -> Tensor:
    if x_format != "half":
        x = from_fp8(weights["x_codes"], x_format, x_scale, x.dtype)
    return linear(x, from_fp8(weights["w_codes"], w_format, w_scale, x.dtype))


def _matmul_notes(
    x: Tensor,
    weights: Tensors,
    w_format: str,
    w_scale: int,
    x_format: str = "half",
    x_scale: int = 0,
) -> dict[str, float]:
    quantised = _fp8_matmul(x.double(), weights, w_format, w_scale, x_format, x_scale)
    return _quantisation_error(quantised, linear(x.double(), weights["w"].double()))


FP8_MATMUL, FP8_WEIGHT_MATMUL = (
    Layer(
        name,
        reference=_fp8_matmul,
        operands=_matmul_operands,
        graphs={"popxl": f"{_POPXL}:fp8_matmul", "poprt": f"{_OPS}:fp8_matmul"},
        dtypes=_HALF,
        partials=partials,
        derive=_matmul_codes,
        notes=_matmul_notes,
    )
    # A product of two fp8 operands always has half partials.
    for name, partials in (("fp8_matmul", _HALF), ("fp8_weight_matmul", _BOTH_PARTIALS))
)


def _int4_codes(weights: Tensors) -> Tensors:
    codes = {}
    for name in _PROJECTIONS:
        codes[f"{name}_codes"], codes[f"{name}_scale"] = quantise_int4(weights[name])
    return codes


def _fp8_codes(weights: Tensors, scale: int) -> Tensors:
    return {f"{name}_codes": to_fp8(weights[name], "F143", scale) for name in _PROJECTIONS}


def _restored(weights: Tensors, name: str, scale: int | None) -> Tensor:
    """The [out, in] weight that its codes stand for: in fp8 if there is a `scale`, or in int4."""
    if scale is None:
        return int4_to_half(weights[f"{name}_codes"], weights[f"{name}_scale"], axis=1).T
    return from_fp8(weights[f"{name}_codes"], "F143", scale)


def _mlp(x: Tensor, weights: Tensors, scale: int | None = None) -> Tensor:
    return gated_mlp(x, *(_restored(weights, name, scale) for name in _PROJECTIONS))


def _mlp_notes(casts_activations: bool) -> Callable[..., dict[str, float]]:
    def notes(x: Tensor, weights: Tensors, scale: int | None = None) -> dict[str, float]:
        def fed(t: Tensor) -> Tensor:
            if scale is None or not casts_activations:
                return t.double()
            return from_fp8(to_fp8(t, "F143", scale), "F143", scale, torch.float64)

        gate, up, down = (_restored(weights, name, scale).double() for name in _PROJECTIONS)
        quantised = linear(fed(silu(linear(fed(x), gate)) * linear(fed(x), up)), down)
        original = gated_mlp(x.double(), *(weights[name].double() for name in _PROJECTIONS))
        return _quantisation_error(quantised, original)

    return notes


def _mlp_stages(casts_activations: bool) -> tuple[Stage, ...]:
    def project(name: str) -> Callable[..., Tensor]:
        def of_half(x: Tensor, weights: Tensors, scale: int | None = None) -> Tensor:
            return linear(x, _restored(weights, name, scale))

        def of_codes(x_codes: Tensor, weights: Tensors, scale: int) -> Tensor:
            return of_half(from_fp8(x_codes, "F143", scale), weights, scale)

        return of_codes if casts_activations else of_half

    def partial(product: Tensor, weights: Tensors, shards: int, scale: int | None = None) -> Tensor:
        return partial_sums(product, _restored(weights, "down", scale), shards)

    def partial_of_codes(
        product_codes: Tensor, weights: Tensors, shards: int, scale: int
    ) -> Tensor:
        return partial(from_fp8(product_codes, "F143", scale), weights, shards, scale)

    stages = (
        Stage("x_codes", lambda x, scale: to_fp8(x, "F143", scale), ROWS),
        Stage("gate_proj", project("gate"), COLUMNS),
        Stage("up_proj", project("up"), COLUMNS),
        Stage("activated", lambda gate_proj: silu(gate_proj), COLUMNS),
        Stage("product", lambda activated, up_proj: activated * up_proj, COLUMNS),
        Stage("product_codes", lambda product, scale: to_fp8(product, "F143", scale), COLUMNS),
        Stage("partial", partial_of_codes if casts_activations else partial, PER_SHARD),
        Stage("y", lambda partial: partial.sum(0), summed=True),
    )
    return tuple(s for s in stages if casts_activations or not s.name.endswith("_codes"))


INT4_MLP, FP8_WEIGHT_MLP = (
    Layer(
        name,
        reference=_mlp,
        operands=mlp_operands,
        graphs={"poprt": f"{_LAYERS}:{name}"},
        dtypes=_HALF,
        partials=_BOTH_PARTIALS,
        stages=_mlp_stages(casts_activations=False),
        derive=derive,
        notes=_mlp_notes(casts_activations=False),
    )
    for name, derive in (("int4_mlp", _int4_codes), ("fp8_weight_mlp", _fp8_codes))
)


def _fp8_mlp_operands(
    tokens: int, hidden: int, intermediate: int, data_parallel: int = 1
) -> dict[str, Operand]:
    x = token_rows(tokens, hidden, data_parallel, peak=lambda top: 32)
    return {"x": x, **mlp_weights(hidden, intermediate)}


# One float16 rounding can move an activation to the next fp8 code, 12% away. A budget for the whole
# layer would have to allow that, so each stage is judged on the codes that it really got.
FP8_MLP = Layer(
    "fp8_mlp",
    reference=None,
    operands=_fp8_mlp_operands,
    graphs={"poprt": f"{_LAYERS}:fp8_mlp"},
    dtypes=_HALF,
    partials=_HALF,
    stages=_mlp_stages(casts_activations=True),
    derive=_fp8_codes,
    notes=_mlp_notes(casts_activations=True),
)
