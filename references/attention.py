"""Rotary embeddings and causal attention, with the casts of transformers' Llama.

Weights are [out, in]. The rows of a projection are its heads, one after another.
"""

from typing import Any

import torch
from torch import Tensor

from ipuverify.references.mlp import biased_linear
from ipuverify.references.norms import Norm, rms_norm


def rotary_frequencies(rotary_dim: int, base: float) -> Tensor:
    """The angle by which each pair of features turns from one position to the next."""
    return 1 / base ** (torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim)


def rotary_tables(
    positions: Tensor, frequencies: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The cosine and sine for each position and pair. The angles stay in float32."""
    angles = positions.float()[:, None] * frequencies
    return angles.cos().to(dtype), angles.sin().to(dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, rotary: str) -> Tensor:
    """Turns each pair (a, b) of x, [..., tokens, features], to (a cos - b sin, b cos + a sin).

    With tables of n columns, the first 2n features turn and the others stay. By "pairs", a and b
    are neighbours, as in GPT-J. By "halves" they are n apart, as in Llama.
    """
    pairs = cos.shape[-1]
    shape, axis = {"pairs": ((pairs, 2), -1), "halves": ((2, pairs), -2)}[rotary]
    a, b = x[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
    return turned if turned.shape == x.shape else torch.cat([turned, x[..., 2 * pairs :]], -1)


def attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None = None, causal: bool = True
) -> Tensor:
    """softmax(q k^T * scale) v on [..., heads, tokens, features], with the softmax in float32.

    A query sees the keys that are less than `window` tokens away, and if `causal` no later one.
    Where there are fewer key heads than query heads, neighbouring query heads share one.
    """
    k, v = (each.repeat_interleave(q.shape[-3] // each.shape[-3], -3) for each in (k, v))
    tokens = q.shape[-2]
    reach = tokens if window is None else window - 1
    visible = torch.ones(tokens, tokens, dtype=torch.bool, device=q.device)
    visible = visible.triu(-reach).tril(0 if causal else reach)
    scores = (q @ k.mT * scale).float().masked_fill(~visible, -torch.inf)
    return scores.softmax(-1).to(v.dtype) @ v


def attention_heads(
    x: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    head_size: int,
    scale: float | None = None,
    window: int | None = None,
    causal: bool = True,
    rotary: str = "none",
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    query_bias: Tensor | None = None,
    key_bias: Tensor | None = None,
    value_bias: Tensor | None = None,
    query_gain: Tensor | None = None,
    key_gain: Tensor | None = None,
    eps: float = 1e-6,
    norm: Norm = rms_norm,
) -> Tensor:
    """What the heads make of x, [..., tokens, hidden], side by side.

    With gains, each query and key head is normalised before it turns, as in Qwen3. `scale` is
    1 / sqrt(head_size) unless it is given.
    """

    def heads(weight: Tensor, bias: Tensor | None, gain: Tensor | None = None) -> Tensor:
        y = biased_linear(x, weight, bias).unflatten(-1, (-1, head_size)).transpose(-3, -2)
        return y if gain is None else norm(y, gain, eps)

    q, k = heads(query, query_bias, query_gain), heads(key, key_bias, key_gain)
    if rotary != "none":
        if cos is None or sin is None:
            raise ValueError(f"rotary={rotary!r} needs the tables cos and sin")
        q, k = rotate(q, cos, sin, rotary), rotate(k, cos, sin, rotary)
    scale = head_size**-0.5 if scale is None else scale
    mixed = attend(q, k, heads(value, value_bias), scale, window, causal)
    return mixed.transpose(-3, -2).flatten(-2)


def attention(
    x: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    out_bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """y = heads(x) out^T + out_bias. The options are those of `attention_heads`."""
    return biased_linear(attention_heads(x, query, key, value, **options), out, out_bias)
