"""PopTransformer's custom ops, each alone. Those for fp8 and int4 are in `poprt_quantised`."""

import torch
from torch import Tensor

from ipuverify._spec.layer import Layer, Operand, token_rows
from ipuverify._spec.placement import Split
from ipuverify.references import poprt

GRAPHS = "ipuverify._device.graphs.poprt.ops"
_EACH = Split("data_parallel", stacked=1)


def _norm_operands(tokens: int, hidden: int, data_parallel: int = 1) -> dict[str, Operand]:
    return {
        # x - mean is stored in float16.
        "x": token_rows(tokens, hidden, data_parallel, peak=lambda top: top / 4),
        "gain": Operand((hidden,), "gain"),
        "bias": Operand((hidden,), "bias"),
    }


def _norm_ce(
    x: Tensor, gain: Tensor, bias: Tensor, eps: float, tokens: int, as_if_alone: bool = False
) -> Tensor:
    """`as_if_alone` holds every row to what it would give in a batch of one."""
    alone = as_if_alone or tokens == 1
    return (poprt.norm_ce_one_row if alone else poprt.norm_ce_many_rows)(x, gain, bias, eps)


NORM_CE = Layer(
    "norm_ce",
    reference=_norm_ce,
    operands=_norm_operands,
    graphs={"poprt": f"{GRAPHS}:norm_ce"},
    dtypes=("float16",),
)


def _softmax_operands(
    tokens: int, hidden: int, stable: bool, data_parallel: int = 1
) -> dict[str, Operand]:
    # x - max must fit, or without it exp(x), which leaves float16 at 11.09.
    x = token_rows(tokens, hidden, data_parallel, peak=lambda top: top / 2 if stable else 8)
    return {"x": x}


SOFTMAX = Layer(
    "softmax_v3",
    reference=poprt.softmax,
    operands=_softmax_operands,
    graphs={"poprt": f"{GRAPHS}:softmax"},
)

REMAP = Layer(
    "remap",
    reference=lambda x: x.clone(),
    operands=lambda tokens, hidden, data_parallel=1: {
        "x": token_rows(tokens, hidden, data_parallel)
    },
    graphs={"poprt": f"{GRAPHS}:remap"},
)


def _cache_operands(
    steps: int, step_length: int, axis: int, width: int, data_parallel: int = 1
) -> dict[str, Operand]:
    """An update has rank 4, and the sequence may lie along any of its axes."""
    shape = [2, 3, width]
    shape.insert(axis, step_length)
    return {
        "step": Operand((steps,), dtype="int32"),
        "update": Operand((data_parallel, steps, *shape), split=_EACH),
    }


def _step_numbers(steps: int, period: int) -> list[int]:
    """A new sequence starts after every `period` steps."""
    return [step % period for step in range(steps)]


def _kv_cache(update: Tensor, steps: int, period: int, slots: int, axis: int) -> Tensor:
    numbers = _step_numbers(steps, period)
    return torch.stack([poprt.kv_cache(own, numbers, slots, axis) for own in update.unbind()])


KV_CACHE = Layer(
    "kv_cache",
    reference=_kv_cache,
    operands=_cache_operands,
    graphs={"poprt": f"{GRAPHS}:kv_cache"},
    outputs={"y": _EACH},
    derive=lambda steps, period: {"step": torch.tensor(_step_numbers(steps, period)).int()},
)
