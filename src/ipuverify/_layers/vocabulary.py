"""The embedding, the head and the cross-entropy, over a padded and sharded vocabulary."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ipuverify._layers.mlp import COLUMNS
from ipuverify._spec.layer import ROWS, Layer, Operand, token_rows
from ipuverify._spec.placement import Split
from ipuverify.references import vocabulary
from ipuverify.references.training import gradients

Tensors = dict[str, Tensor]
# popxl-addons gives each shard a multiple of so many tokens.
_ALIGNMENT = 16


def padded_size(vocab: int, shards: int) -> int:
    return vocab + -vocab % (_ALIGNMENT * shards)


def _graphs(name: str) -> dict[str, str]:
    return {
        "popxl": f"ipuverify._device.graphs.vocabulary:{name}",
        "torch": f"ipuverify._layers.eager.vocabulary:{name}",
    }


def _ids(rows: int) -> Operand:
    return Operand((rows,), split=ROWS, dtype="int32")


def _token_ids(drawn: Tensor, vocab: int) -> Tensor:
    """As in text, a few tokens come often: one id in four is the first token or the last."""
    kind = drawn // vocab % 8
    return torch.where(kind < 2, kind * (vocab - 1), drawn % vocab)


def _embedding_operands(
    tokens: int, hidden: int, vocab: int, data_parallel: int = 1
) -> dict[str, Operand]:
    table = Operand((vocab, hidden), "variable", Split("shards"))
    return {"ids": _ids(data_parallel * tokens), "table": table}


EMBEDDING = Layer(
    "embedding",
    reference=vocabulary.embedding,
    operands=_embedding_operands,
    graphs=_graphs("embedding"),
    derive=lambda ids, vocab: {"ids": _token_ids(ids, vocab)},
)


def _embedding_gradient_operands(
    tokens: int, hidden: int, vocab: int, data_parallel: int = 1
) -> dict[str, Operand]:
    dy = token_rows(tokens, hidden, data_parallel, lambda top: top / (2 * data_parallel * tokens))
    return _embedding_operands(tokens, hidden, vocab, data_parallel) | {"dy": dy}


def _embedding_gradient(ids: Tensor, dy: Tensor, vocab: int, shards: int) -> Tensor:
    gradient = vocabulary.embedding_gradient(ids, dy, vocab)
    return pad(gradient, (0, 0, 0, padded_size(vocab, shards) - vocab))


EMBEDDING_GRADIENT = replace(
    EMBEDDING,
    name="embedding_gradient",
    reference=_embedding_gradient,
    operands=_embedding_gradient_operands,
    outputs={"d_table": Split("shards")},
    # A scatter adds one token at a time, and stores each sum.
    lowering=lambda tokens, data_parallel=1: {"shards": (data_parallel, data_parallel * tokens)},
)


def _head_operands(
    tokens: int, hidden: int, vocab: int, biased: bool = False, data_parallel: int = 1
) -> dict[str, Operand]:
    operands = {
        "x": token_rows(tokens, hidden, data_parallel, peak=lambda top: top / 16),
        "weight": Operand((vocab, hidden), "weight", Split("shards")),
    }
    return operands | {"bias": Operand((vocab,), "bias", Split("shards"))} if biased else operands


LM_HEAD = Layer(
    "lm_head",
    reference=vocabulary.lm_head,
    operands=_head_operands,
    graphs=_graphs("lm_head") | {"poprt": "ipuverify._device.graphs.poprt.layers:lm_head"},
    partials=("float32", "float16"),
    lowering=lambda: {"shards": 1},
)


def _loss_operands(
    tokens: int, vocab: int, shards: int, data_parallel: int = 1
) -> dict[str, Operand]:
    """The logits x include the padding's, which are drawn like the others and must not count."""
    shape = (data_parallel * tokens, padded_size(vocab, shards))
    # A loss is up to the distance between two logits.
    return {"x": Operand(shape, split=COLUMNS, peak=lambda top: top / 4), "labels": _ids(shape[0])}


def _labels(labels: Tensor, tokens: int, vocab: int) -> Tensors:
    """Data-parallel groups ignore one label in four, then three, then two. The first is kept."""
    rows = torch.arange(len(labels))
    quarters = torch.tensor([1, 3, 2])[rows // tokens % 3]
    ignored = (labels // (8 * vocab) % 4 < quarters) & (rows > 0)
    return {"labels": _token_ids(labels, vocab).masked_fill(ignored, vocabulary.IGNORED)}


def _cross_entropy(x: Tensor, labels: Tensor, vocab: int) -> tuple[Tensor, Tensor]:
    loss, losses = vocabulary.cross_entropy(x[:, :vocab], labels)
    return loss[None], losses


CROSS_ENTROPY = Layer(
    "cross_entropy",
    reference=_cross_entropy,
    operands=_loss_operands,
    graphs=_graphs("cross_entropy"),
    outputs={"loss": Split(), "losses": ROWS},
    lowering=lambda shards, data_parallel=1: {"shards": (shards, data_parallel)},
    derive=_labels,
)


def _loss_gradient(x: Tensor, labels: Tensor, dy: Tensor, vocab: int) -> Tensors:
    return gradients(lambda x: _cross_entropy(x, labels, vocab)[0], dy, {"x": x})


CROSS_ENTROPY_GRADIENT = replace(
    CROSS_ENTROPY,
    name="cross_entropy_gradient",
    reference=_loss_gradient,
    # dy is the scale of the loss.
    operands=lambda tokens, vocab, shards, data_parallel=1: (
        _loss_operands(tokens, vocab, shards, data_parallel)
        | {"dy": Operand((1,), dtype="float32", peak=lambda top: 1024)}
    ),
    outputs={"d_x": COLUMNS},
)
