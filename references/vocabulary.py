"""The two ends of a language model: the embedding, and the head with its loss."""

import torch
from torch import Tensor
from torch.nn import functional

from ipuverify.references.mlp import biased_linear

# The label that torch and transformers leave out of a loss.
IGNORED = -100


def embedding(ids: Tensor, table: Tensor) -> Tensor:
    """The row of the table for each id. Nothing rounds."""
    return table[ids.long()]


def embedding_gradient(ids: Tensor, dy: Tensor, vocab: int) -> Tensor:
    """Each row of the table gets the sum of dy over the tokens that read it.

    As a product, the sum may be taken in any order.
    """
    reads = torch.arange(vocab, device=ids.device)[:, None] == ids
    return reads.to(dy.dtype) @ dy


def lm_head(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The logits, x weight^T + bias."""
    return biased_linear(x, weight, bias)


def cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The mean loss of the tokens that are not ignored, in float32, and each token's own loss."""
    losses = functional.cross_entropy(logits, labels.long(), ignore_index=IGNORED, reduction="none")
    return losses.float().sum() / (labels != IGNORED).sum().float(), losses
