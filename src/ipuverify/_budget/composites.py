"""Ops that have no rule of their own, spelt out in ops that have."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ipuverify._budget.torch_private import Op


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(later, -torch.inf)
    if attn_mask is not None:
        scores = scores + attn_mask
    return scores.softmax(-1) @ value, torch.zeros(scores.shape[:-1])


def _numbered(x: Tensor) -> Tensor:
    return torch.arange(x.numel()).view(x.shape)


def _added_at(x: Tensor, places: Tensor, terms: Tensor) -> Tensor:
    """Terms that share a place are added one after another, and each sum is stored."""
    places, order = places.flatten().sort(stable=True)
    turns = torch.arange(len(places)) - torch.searchsorted(places, places)
    out, terms = x.flatten(), terms.flatten()[order]
    for turn in range(int(turns.max()) + 1 if len(turns) else 0):
        now = places[turns == turn]
        out = out.index_put((now,), out[now] + terms[turns == turn])
    return out.view(x.shape).clone()


def _index_put(x: Tensor, indices: Sequence[Any], terms: Tensor, accumulate: bool) -> Tensor:
    places = torch.ops.aten.index(_numbered(x), indices)
    return _added_at(x, places, terms.expand(places.shape))


def _scatter_add(x: Tensor, dim: int, index: Tensor, terms: Tensor) -> Tensor:
    return _added_at(x, _numbered(x).gather(dim, index), terms[tuple(map(slice, index.shape))])


_OURS: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "index_put": _index_put,
    "scatter_add": _scatter_add,
}


def spelling(op: Op) -> Callable[..., Any] | None:
    """torch has spellings for most of its ops."""
    return _OURS.get(op.name) or op.decomposition()
