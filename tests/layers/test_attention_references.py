"""Attention, the decoder layer and the vocabulary's layers, against transformers' own modules.

Where both take the same steps, they agree bit for bit. Elsewhere the module's result is held to the
reference's budget.
"""

import itertools

import numpy as np
import pytest
import torch
import transformers
from transformers.loss.loss_utils import fixed_cross_entropy

from ipuverify import UsageError, assert_matches, compare
from ipuverify._device.graphs.heads import Heads
from ipuverify.references import blocks, mlp, vocabulary
from ipuverify.references.attention import attention, rotary_frequencies, rotary_tables
from ipuverify.references.training import gradients

TOKENS, HIDDEN, HEAD, BASE = 7, 32, 8, 1e4
SIZES = {
    "vocab_size": 20,
    "hidden_size": HIDDEN,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": HEAD}
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


def model(family, dtype=torch.float32, **options):
    """With weights large enough that the softmax is far from even, and no bias of zero."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | options)
    made = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    for weight in made.parameters():
        mean, spread = (0, weight.shape[-1] ** -0.5 * 1.5) if weight.ndim > 1 else (1, 0.5)
        weight.requires_grad_(False).normal_(mean, spread).data = weight.data.to(dtype)
    return made


def seen(whole, part, start=0):
    """The input and the output of a part, as the whole model runs from position `start`."""
    found = []

    def keep(module, args, kwargs, output):
        x = args[0] if args else kwargs["hidden_states"]
        found.extend([x[0], (output[0] if isinstance(output, tuple) else output)[0]])

    part.register_forward_hook(keep, with_kwargs=True)
    positions = start + torch.arange(TOKENS)[None]
    whole(torch.arange(1, TOKENS + 1)[None], position_ids=positions)
    return found


def turning(rotary="halves", rotary_dim=HEAD, start=0, dtype=torch.float32):
    positions = start + torch.arange(TOKENS)
    cos, sin = rotary_tables(positions, rotary_frequencies(rotary_dim, BASE), dtype)
    return {"rotary": rotary, "cos": cos, "sin": sin, "head_size": HEAD}


def operands(part, out="o_proj"):
    names = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": out}
    found = {name: getattr(part, theirs).weight for name, theirs in names.items()}
    return found | {f"{name}_bias": getattr(part, theirs).bias for name, theirs in names.items()}


@DTYPES
@pytest.mark.parametrize(
    ("family", "options", "ours"),
    [
        ("llama", {"attention_bias": True}, {}),
        ("mistral", {"sliding_window": 3}, {"window": 3}),
        ("qwen2", {}, {}),
        ("qwen3", {"rms_norm_eps": 1e-2}, {"eps": 1e-2}),
    ],
)
def test_attention_is_that_of_each_family_bit_for_bit(family, options, ours, dtype):
    whole = model(family, dtype, **GROUPED, **options)
    part = whole.layers[0].self_attn
    x, expected = seen(whole, part, start=32760)
    weights = operands(part)
    if family == "qwen3":
        weights |= {"query_gain": part.q_norm.weight, "key_gain": part.k_norm.weight}
    options = ours | turning(start=32760, dtype=dtype)
    if weights["query_bias"] is None:
        assert torch.equal(attention(x, **weights, **options), expected)
    else:
        # torch adds a bias before it stores the product, which saves a rounding.
        assert_matches(expected, lambda x: attention(x, **weights, **options), x)


def test_a_partial_rotation_by_pairs_is_gpt_js():
    whole = model("gptj", rotary_dim=4)
    x, expected = seen(whole, whole.h[0].attn, start=40)
    weights = operands(whole.h[0].attn, "out_proj")

    def ours(rotary):
        return lambda x: attention(x, **weights, **turning(rotary, 4, start=40))

    assert_matches(expected, ours("pairs"), x)
    assert compare(expected, ours("halves"), x).status == "fail"


def test_a_partial_rotation_by_halves_is_gpt_neoxs():
    whole = model("gpt_neox", rotary_pct=0.5)
    part = whole.layers[0].attention
    x, expected = seen(whole, part)
    weights = {"out": part.dense.weight, "out_bias": part.dense.bias}
    for kind, suffix in (("weight", ""), ("bias", "_bias")):
        by_head = getattr(part.query_key_value, kind).unflatten(0, (-1, 3, HEAD))
        for index, name in enumerate(("query", "key", "value")):
            weights[name + suffix] = by_head[:, index].flatten(0, 1)
    assert_matches(expected, lambda x: attention(x, **weights, **turning(rotary_dim=4)), x)


def test_attention_without_a_causal_mask_is_berts():
    whole = model("bert")
    part = whole.encoder.layer[0].attention.self
    x, expected = seen(whole, part)
    linears = {name: getattr(part, name) for name in ("query", "key", "value")}
    weights = {name: linear.weight for name, linear in linears.items()}
    weights |= {f"{name}_bias": linear.bias for name, linear in linears.items()}
    options = {"out": torch.eye(HIDDEN), "head_size": HEAD, "causal": False}
    assert_matches(expected, lambda x: attention(x, **weights, **options), x)


@DTYPES
def test_the_decoder_layer_is_llamas_bit_for_bit(dtype):
    whole = model("llama", dtype, **GROUPED, rms_norm_eps=1e-2)
    layer = whole.layers[0]
    x, expected = seen(whole, layer)
    gains = layer.input_layernorm.weight, layer.post_attention_layernorm.weight
    matrices = layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight, layer.mlp.down_proj.weight
    heads = operands(layer.self_attn) | turning(dtype=dtype)
    assert torch.equal(blocks.llama_layer(x, *gains, *matrices, 1e-2, **heads), expected)


def test_the_gradients_of_attention_are_those_of_llamas_backward_pass():
    whole = model("llama", **GROUPED).requires_grad_()
    part = whole.layers[0].self_attn
    x, y = seen(whole, part)
    weights = {name: weight for name, weight in operands(part).items() if weight is not None}
    dy = torch.randn_like(y)
    expected = torch.autograd.grad(y, list(weights.values()), dy)

    def ours(x, dy):
        return tuple(gradients(attention, dy, weights, x=x, **turning()).values())

    assert_matches(expected, ours, x.detach(), dy)


@DTYPES
def test_a_gelu_gate_is_gemmas_bit_for_bit(dtype):
    whole = model("gemma", dtype, **GROUPED)
    part = whole.layers[0].mlp
    x, expected = seen(whole, part)
    matrices = part.gate_proj.weight, part.up_proj.weight, part.down_proj.weight
    assert torch.equal(mlp.gated_mlp(x, *matrices, "gelu_tanh"), expected)


def test_the_plain_mlp_is_gpt_2s():
    whole = model("gpt2")
    part = whole.h[0].mlp
    x, expected = seen(whole, part)
    weights = part.c_fc.weight.T, part.c_fc.bias, part.c_proj.weight.T, part.c_proj.bias
    assert_matches(expected, lambda x: mlp.plain_mlp(x, *weights, "gelu_tanh"), x)
    assert compare(expected, lambda x: mlp.plain_mlp(x, *weights, "gelu"), x).status == "fail"


def test_the_loss_is_that_of_transformers_and_leaves_out_ignored_labels():
    torch.manual_seed(0)
    logits, labels = 3 * torch.randn(6, 11), torch.tensor([3, -100, 10, 0, -100, 3])
    expected = fixed_cross_entropy(logits, labels)
    assert_matches(expected, lambda logits: vocabulary.cross_entropy(logits, labels)[0], logits)
    assert (vocabulary.cross_entropy(logits, labels)[1] == 0).tolist() == (labels < 0).tolist()


def test_the_embedding_and_its_gradient_are_torchs():
    module, ids = torch.nn.Embedding(5, 3), torch.tensor([4, 0, 4, 2], dtype=torch.int32)
    dy = torch.arange(12.0).view(4, 3)
    module(ids).backward(dy)
    assert torch.equal(vocabulary.embedding(ids, module.weight), module(ids))
    assert torch.equal(vocabulary.embedding_gradient(ids, dy, 5), module.weight.grad)


def test_each_query_head_is_placed_once_beside_its_key_head():
    for kv_heads, readers, shards in itertools.product(range(1, 6), range(1, 6), range(1, 17)):
        heads = Heads(kv_heads * readers, kv_heads, 1, shards)
        queries, keys = heads.order("query"), heads.order("key").repeat(heads.readers)
        real = queries < heads.heads
        assert queries[real].tolist() == list(range(heads.heads))
        assert np.array_equal(keys[real], queries[real] // readers)


@pytest.mark.parametrize(("shards", "busy"), [(1, 1), (2, 2), (4, 3), (6, 6), (9, 9), (16, 9)])
def test_key_heads_are_repeated_to_keep_more_shards_busy(shards, busy):
    assert Heads(9, 3, 64, shards).busy_shards == busy


def test_key_heads_that_do_not_divide_the_query_heads_are_refused():
    with pytest.raises(UsageError, match="2 key heads do not divide 9 query heads"):
        Heads(9, 2, 64)
