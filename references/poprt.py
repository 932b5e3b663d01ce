"""PopTransformer's custom ops and layers, with a cast wherever they round.

An fp8 tensor is held as uint8 codes, and a code stands for its value times 2**scale.
"""

import torch
from torch import Tensor

FP8 = {"F143": torch.float8_e4m3fnuz, "F152": torch.float8_e5m2fnuz}


def rms_normed(x: Tensor, mean_square: Tensor, eps: float) -> Tensor:
    """x / sqrt(mean_square + eps), where the factor is rounded to the dtype of x before use."""
    return x * torch.sqrt(mean_square + eps).reciprocal().to(x.dtype)


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """y = x / sqrt(mean(x^2) + eps) * gain, with one rounding more than Llama's own."""
    return rms_normed(x, x.float().square().mean(-1, keepdim=True), eps) * gain


def norm_ce_one_row(x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Layer norm as NormCE does it for a lone row: var = mean(x^2) - mean(x)^2, in float32."""
    mean = x.float().mean(-1, keepdim=True)
    variance = x.float().square().mean(-1, keepdim=True) - mean.square()
    return (x - mean.to(x.dtype)) * torch.rsqrt(variance + eps).to(x.dtype) * gain + bias


def norm_ce_many_rows(x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
    """The same for two rows or more: the mean is rounded before it is squared, and var >= 0."""
    mean = x.float().mean(-1, keepdim=True).to(x.dtype)
    variance = (x.float().square().mean(-1, keepdim=True) - mean.float().square()).clamp(min=0)
    return (x - mean) * torch.rsqrt(variance + eps).to(x.dtype) * gain + bias


def softmax(x: Tensor, stable: bool) -> Tensor:
    """y = exp(x) / sum(exp(x)) along the last dimension. Only the sum is kept in float32."""
    powers = torch.exp(x - x.amax(-1, keepdim=True) if stable else x)
    return powers * powers.float().sum(-1, keepdim=True).reciprocal().to(x.dtype)


def kv_cache(updates: Tensor, steps: list[int], slots: int, axis: int) -> Tensor:
    """The cache after each update: the newest entries first, then zeros. Step 0 empties it."""
    shape = list(updates.shape[1:])
    shape[axis] = slots
    cache = empty = updates.new_zeros(shape)
    after = []
    for step, update in zip(steps, updates.unbind(), strict=True):
        cache = torch.cat([update, cache if step else empty], axis).narrow(axis, 0, slots)
        after.append(cache)
    return torch.stack(after)


def int4_to_half(packed: Tensor, scale: Tensor, axis: int) -> Tensor:
    """Each int8 holds two signed numbers that are neighbours along `axis`, the high nibble first.

    In the result that axis is the first, and each column has its own scale.
    """
    packed = packed.T if axis else packed
    codes = torch.stack([packed >> 4, packed << 4 >> 4], 1).flatten(0, 1)
    return (codes.float() * scale.float()).to(scale.dtype)


def quantise_int4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The packed codes and the scales of an [out, in] weight, each row's largest becoming 7."""
    scale = (weight.float().abs().amax(1) / 7).clamp(min=2.0**-24).half()
    codes = (weight.float() / scale[:, None]).round().clamp(-8, 7).to(torch.int8)
    return codes[:, 0::2] << 4 | codes[:, 1::2] & 15, scale


def to_fp8(x: Tensor, fp8_format: str, scale: int) -> Tensor:
    """The codes nearest to x / 2**scale, ties to even.

    A finite number that is too large gives the largest code of its sign; NaN and infinity give
    0x80, the only NaN. There is no negative zero.
    """
    scaled, top = x.float() * 2.0**-scale, torch.finfo(FP8[fp8_format]).max
    clamped = torch.where(scaled.isinf(), scaled, scaled.clamp(-top, top))
    return clamped.to(FP8[fp8_format]).view(torch.uint8)


def from_fp8(
    codes: Tensor, fp8_format: str, scale: int, dtype: torch.dtype = torch.float16
) -> Tensor:
    return codes.view(FP8[fp8_format]).to(dtype) * 2.0**scale
