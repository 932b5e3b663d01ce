"""The decoder in popxl: tensor parallel, with one graph that loops over remote weights."""

from functools import partial

import numpy as np
import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons.array_munging import shard
from popxl_addons.layers import Embedding, Linear
from popxl_addons.ops.replicated_all_reduce_TP import replicated_all_reduce
from popxl_addons.remote import load_remote_graph, named_variable_buffers

SHARDS = 2


def everyone():
    return popxl.gcg().ir.replica_grouping(group_size=SHARDS)


def sharded_linear(width):
    return Linear(width, bias=False, replica_grouping=everyone().transpose())


class Norm(addons.Module):
    def __init__(self, sizes):
        super().__init__()
        self.eps = sizes.eps

    def build(self, x):
        weight = self.add_variable_input("weight", partial(np.ones, x.shape[-1]), x.dtype)
        wide = ops.cast(x, popxl.float32)
        variance = ops.mean(wide * wide, -1, keepdims=True)
        wide = wide / ops.sqrt(variance + self.eps)
        return ops.cast(wide, x.dtype) * weight


class Attention(addons.Module):
    def __init__(self, sizes):
        super().__init__()
        self.sizes, self.key_heads = sizes, sizes.key_heads // SHARDS
        self.qkv = sharded_linear((sizes.heads + 2 * sizes.key_heads) * sizes.head_size // SHARDS)
        self.out = sharded_linear(sizes.hidden)

    def build(self, x):
        tokens, size = x.shape[0], self.sizes.head_size
        # Each key head comes after its own query heads, and before its value head.
        qkv = self.qkv(x).reshape((tokens, self.key_heads, -1, size)).transpose((1, 2, 0, 3))
        q, k, v = qkv[:, :-2], qkv[:, -2:-1], qkv[:, -1:]
        angles = np.arange(tokens)[:, None] * self.sizes.rotary_base ** (
            -np.arange(0, size, 2) / size
        )
        cos = popxl.constant(np.cos(angles), x.dtype, name="cos")
        sin = popxl.constant(np.sin(angles), x.dtype, name="sin")
        q, k = rotated(q, cos, sin), rotated(k, cos, sin)
        scores = q @ k.transpose((0, 1, 3, 2))
        scores = scores * size**-0.5
        mask = popxl.constant(-1e4 * np.triu(np.ones((tokens, tokens)), 1), x.dtype, name="mask")
        weights = ops.softmax(scores + mask, axis=-1)
        mixed = (weights @ v).transpose((2, 0, 1, 3)).reshape((tokens, -1))
        y = replicated_all_reduce(self.out(mixed), group=everyone())
        return y + self.add_variable_input("bias", partial(np.zeros, y.shape[-1]), x.dtype)


def rotated(x, cos, sin):
    first, second = ops.split(x, 2, axis=-1)
    return ops.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)


class MLP(addons.Module):
    def __init__(self, sizes):
        super().__init__()
        self.gate = sharded_linear(sizes.intermediate // SHARDS)
        self.up = sharded_linear(sizes.intermediate // SHARDS)
        self.down = sharded_linear(sizes.hidden)

    def build(self, x):
        gated = ops.swish(self.gate(x)) * self.up(x)
        return replicated_all_reduce(self.down(gated), group=everyone())


class Block(addons.Module):
    def __init__(self, sizes):
        super().__init__()
        self.norm_1, self.attention = Norm(sizes), Attention(sizes)
        self.norm_2, self.mlp = Norm(sizes), MLP(sizes)

    def build(self, x):
        x = x + self.attention(self.norm_1(x))
        return x + self.mlp(self.norm_2(x))


class Head(addons.Module):
    """Each replica has a share of the vocabulary, which is padded."""

    def __init__(self, sizes):
        super().__init__()
        self.vocabulary, self.norm = sizes.vocabulary, Norm(sizes)
        self.head = sharded_linear(Embedding.get_vocab_shard_size(sizes.vocabulary, SHARDS))

    def build(self, x):
        last = self.head(self.norm(x))[x.shape[0] - 1]
        logits = ops.collectives.replicated_all_gather(last, group=everyone())
        return logits.reshape((-1,))[: self.vocabulary]


def next_logits(sizes, weights, tokens, dtype=popxl.float16):
    """Builds the program, loads the torch model's weights, and runs it on a prompt."""
    ir = popxl.Ir(replication=SHARDS)
    with ir.main_graph, popxl.in_sequence():
        feed = popxl.h2d_stream((len(tokens),), popxl.int32, name="tokens")
        table = Embedding(dtype, sizes.vocabulary, sizes.hidden, 0, everyone().transpose())
        x, embedding = call(table, ops.host_load(feed), "embedding")
        x = replicated_all_reduce(x, group=everyone())
        x, layers = loop(Block(sizes), x, sizes.layers)
        logits, head = call(Head(sizes), x, "final")
        result = addons.host_store(logits)
    padded = SHARDS * table.vocab_shard_size - sizes.vocabulary
    data = {
        embedding.weight: shard(
            np.pad(weights["embedding.weight"], ((0, padded), (0, 0))), SHARDS, 0
        ),
        head.head.weight: shard(np.pad(weights["head.weight"], ((0, padded), (0, 0))).T, SHARDS, 1),
        head.norm.weight: weights["norm.weight"],
    }
    for number, layer in enumerate(layers):
        data.update(layer_data(layer, sizes, lambda name, n=number: weights[f"layers.{n}.{name}"]))
    with popxl.Session(ir, "ipu_hw") as session:
        session.write_variables_data({t: x.astype(dtype.as_numpy()) for t, x in data.items()})
        own = np.asarray(tokens) - table.offsets[:, None]
        return session.run({feed: own.astype(np.int32)})[result][0]


def call(module, x, name):
    factories, graph = module.create_graph(x)
    variables = factories.init(name)
    return graph.bind(variables).call(x)[0], variables


def loop(block, x, count):
    factories, graph = block.create_graph(x)
    buffers = named_variable_buffers(factories, entries=count, shard_over_dict=False)
    layers = [factories.init_remote(buffers, n, f"layers.{n}", empty=True) for n in range(count)]

    def layer(x, n):
        load, names = load_remote_graph(buffers)
        return graph.bind(addons.NamedTensors.pack(names, load.call(n))).call(x)[0], n + 1

    first = popxl.constant(0, name="first_layer")
    return ops.repeat(popxl.gcg().ir.create_graph(layer, x, first), count, x, first)[0], layers


def layer_data(layer, sizes, weight):
    """popxl's matrices are the transposes of torch's."""
    q, k, v = (weight(f"attention.{name}.weight") for name in "qkv")
    by_key_head = [each.reshape(sizes.key_heads, -1, sizes.hidden) for each in (q, k, v)]
    qkv = np.concatenate(by_key_head, 1).reshape(-1, sizes.hidden)
    return {
        layer.norm_1.weight: weight("norm_1.weight"),
        layer.attention.qkv.weight: shard(qkv.T, SHARDS, 1),
        layer.attention.out.weight: shard(weight("attention.out.weight").T, SHARDS, 0),
        layer.attention.bias: weight("attention.out.bias"),
        layer.norm_2.weight: weight("norm_2.weight"),
        layer.mlp.gate.weight: shard(weight("mlp.gate.weight").T, SHARDS, 1),
        layer.mlp.up.weight: shard(weight("mlp.up.weight").T, SHARDS, 1),
        layer.mlp.down.weight: shard(weight("mlp.down.weight").T, SHARDS, 0),
    }
