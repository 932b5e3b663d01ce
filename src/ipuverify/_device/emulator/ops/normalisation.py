"""Group norm, of which layer norm is the one-group case, and addons' distributed layer norm."""

from __future__ import annotations

from typing import Any

from .. import SdkError, norms, warn_of_defect
from .table import OPS, Call, Forward, Op, Spec, common_dtype

_SPREAD = norms.NormLayout(axes=(3,), distributed=True)  # (groups, members, rows, hidden)


def _shape(x: Spec, gain: Spec, bias: Spec, groups: int = 1, **_: Any) -> list[Spec]:
    if len(x.shape) < 2 or x.shape[1] % groups:
        raise SdkError(f"axis 1 of shape {x.shape} cannot be normalised in {groups} groups")
    if gain.size != x.shape[1] or bias.size != x.shape[1]:
        raise SdkError(
            f"the norm's channels are axis 1 of {x.shape}, but its weight has shape {gain.shape} "
            f"and its bias {bias.shape}"
        )
    statistic = Spec((x.shape[0] * groups,), common_dtype(x, gain, bias))
    return [Spec(x.shape, x.dtype), statistic, statistic]


def _grouped(
    c: Call, groups: int
) -> tuple[norms.NormLayout, tuple[int, int, int], tuple[int, int]]:
    """The layout of (replicas, rows, a, b, rest), its (rows, a, b), and a statistic's (a, b)."""
    rows, channels = c.inputs[0].shape[:2]
    if c.fpu.strided_groups:
        return norms.NormLayout((2, 4)), (rows, channels // groups, groups), (1, groups)
    return norms.NormLayout((4, 3)), (rows, groups, channels // groups), (groups, 1)


def _group_norm(c: Call, x: Any, gain: Any, bias: Any, groups: int, eps: float) -> list[Any]:
    layout, shape, _ = _grouped(c, groups)
    x = x.reshape(len(x), *shape, -1)
    gain, bias = (p.reshape(len(p), 1, *shape[1:], 1) for p in (gain, bias))
    mean, inverse_std = norms.statistics(c.fpu, x, layout, eps, c.out.dtype)
    whitened = norms.whiten(c.fpu, x, mean, inverse_std, c.out.dtype)
    y = norms.scale_and_shift(c.fpu, whitened, gain, bias, c.out.dtype)
    return [y.reshape(-1, *c.out.shape), mean.reshape(len(x), -1), inverse_std.reshape(len(x), -1)]


def _group_norm_grad(c: Call, x: Any, gain: Any, dy: Any, *statistics: Any, groups: int) -> Any:
    layout, shape, per_row = _grouped(c, groups)
    x, dy = (t.reshape(len(t), *shape, -1) for t in (x, dy))
    mean, inverse_std = (s.reshape(len(s), shape[0], *per_row, 1) for s in statistics)
    whitened = norms.whiten(c.fpu, x, mean, inverse_std, c.out.dtype)
    scaled = c.round(dy * gain.reshape(len(gain), 1, *shape[1:], 1))
    dx = norms.input_gradient(c.fpu, scaled, whitened, inverse_std, layout, c.out.dtype)
    parameters = norms.parameter_gradients(c.fpu, dy, whitened, (4, 1), c.out.dtype)
    return [dx.reshape(-1, *c.out.shape), *(p.reshape(-1, *c.inputs[1].shape) for p in parameters)]


def _distributed(c: Call, x: Any, gain: Any, bias: Any, eps: float, group: Any) -> list[Any]:
    mean, inverse_std = norms.statistics(c.fpu, x, _SPREAD, eps, c.out.dtype)
    whitened = norms.whiten(c.fpu, x, mean, inverse_std, c.out.dtype)
    y = norms.scale_and_shift(c.fpu, whitened, gain[:, :, None], bias[:, :, None], c.out.dtype)
    return [y, mean[..., 0], inverse_std[..., 0]]


def _distributed_grad(c: Call, x: Any, gain: Any, dy: Any, *statistics: Any, group: Any) -> Any:
    if (gain != 1).any():
        warn_of_defect(
            "the input gradient of layer_norm_distributed leaves out the gain; give it a gain of "
            "ones and multiply afterwards"
        )
    mean, inverse_std = (s[..., None] for s in statistics)
    whitened = norms.whiten(c.fpu, x, mean, inverse_std, c.out.dtype)
    dx = norms.input_gradient(c.fpu, dy, whitened, inverse_std, _SPREAD, c.out.dtype)
    parameters = norms.parameter_gradients(c.fpu, dy, whitened, (2,), c.out.dtype)
    return [dx, *(p[:, :, 0] for p in parameters)]


def _register(name: str, forward: Any, backward: Any, kind: str) -> None:
    def gradient(f: Forward, dy: Any, *unused: Any, eps: float, **attributes: Any) -> Any:
        return f.emit(f"{name}_grad", *f.inputs[:2], dy, *f.outputs[1:], **attributes)

    OPS[name] = Op(_shape, forward, gradient, kind)
    OPS[f"{name}_grad"] = Op(lambda x, gain, *rest, **_: [x, gain, gain], backward, None, kind)


_register("group_norm", _group_norm, _group_norm_grad, "rounds")
_register("layer_norm_distributed", _distributed, _distributed_grad, "collective")
