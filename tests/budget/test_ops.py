"""Every rule admits torch's own kernel, and rejects the same result a little too large."""

import pytest
import torch
from torch import nn
from torch.nn import functional as f

from ipuverify import compare


def in_place(x, w):
    y = x * 3
    y[:, ::2] += w[0, ::2]
    y[0].mul_(w[1]).sigmoid_()
    y[1] = 0.5
    y[2:4] = x[2:4].float().exp()
    return torch.add(y, x, out=torch.empty_like(y))


def attention(x, w):
    heads = (x @ w.T / 7).view(1, 2, 12, -1)
    return f.scaled_dot_product_attention(heads, heads.flip(2), heads, is_causal=True)


def shared_heads(x, w):
    """The first query may see no key."""
    query, key = x.view(1, 4, 12, -1) / 2, w.view(1, 2, 16, -1)
    mask = torch.ones(12, 16, dtype=torch.bool).tril(-1)
    return f.scaled_dot_product_attention(query, key, key.flip(2), mask, enable_gqa=True)


def convolution(x, w):
    kernels = w[:8, :18].reshape(8, 2, 3, 3)
    return f.conv2d(x.view(2, 4, 12, 12), kernels, w[8, :8], stride=2, padding=1, groups=2)


def rotation(x, w):
    turns = torch.polar(torch.ones(24), w[0, :24].float())
    pairs = torch.view_as_complex(x.float().view(24, 24, 2))
    return torch.view_as_real(pairs * turns.conj()).to(x.dtype)


def clipping(x, w):
    weights = [nn.Parameter(each.clone()) for each in (x, w)]
    for weight in weights:
        weight.grad = weight.detach() * 3
    nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
    return weights[0].grad


def adam(x, w):
    weight = nn.Parameter(x.float().clone())
    optimizer = torch.optim.AdamW([weight], lr=0.1)
    for row in w[:3]:
        weight.grad = row.float().expand_as(weight).clone()
        optimizer.step()
    return weight.detach()


def gradient(function):
    def of(x, w):
        x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
        y = function(x, w)
        dy = torch.arange(y.numel()).sin().view(y.shape).to(y.dtype)
        return torch.autograd.grad(y, (x, w), dy)

    return of


SMOOTH = {
    "linear": lambda x, w: f.linear(x.view(2, 12, -1), w, w[0, :16]),
    "batched": lambda x, w: torch.einsum("bik,bjk->bij", x.view(2, 12, -1), w.view(2, 8, -1)),
    "vectors": lambda x, w: x @ w[0] + w[1] @ w[2],
    "arithmetic": lambda x, w: (2 - x * w[0]) / (w[1].abs() + 1) - torch.sub(x, w[2], alpha=0.3),
    "powers": lambda x, w: x**3 + (w[0].abs() + 1) ** -0.5 + 2 ** w[1] + x.abs().add(1).pow(1.7),
    "square": lambda x, w: (y := x * w[0]) * y,
    "logs": lambda x, w: (x * x + 1).log() + (w[0] * w[0]).log1p() + x.expm1() + x.erf(),
    "sum": lambda x, w: (x * w[0]).view(2, 12, -1).sum((0, 2)),
    "mean": lambda x, w: (x * w[0]).mean(0, keepdim=True),
    "variance": lambda x, w: (x * w[0]).var(1) + x.std(1, correction=0),
    "norm": lambda x, w: f.normalize(x * w[0]),
    "layer_norm": lambda x, w: f.layer_norm(x, w[0].shape, w[0], w[1]),
    "layer_norm_2d": lambda x, w: f.layer_norm(x.view(12, 2, -1), w[:2].shape, w[:2]),
    "rms_norm": lambda x, w: f.rms_norm(x, w[0].shape, w[0], 1e-5),
    "softmax": lambda x, w: (x * w[0]).softmax(0),
    "log_softmax": lambda x, w: (x * w[0]).log_softmax(-1) + x.logsumexp(-1, True),
    "views": lambda x, w: (x * w[0]).T.reshape(4, -1)[1:, ::3].unsqueeze(0).expand(2, -1, -1),
    "joins": lambda x, w: f.pad(torch.cat([x / 3, w]).roll(2, 1).tril(30), (1, 2), value=0.3),
    "casts": lambda x, w: (x.float() * w[0]).to(x.dtype).float().sin().to(x.dtype),
    "relu": lambda x, w: f.relu(x @ w.T),
    "tanh_gelu": lambda x, w: f.gelu(x * w[0], approximate="tanh"),
    "gelu_tail": lambda x, w: f.gelu(8 * x) * w[0],
    **{
        name: lambda x, w, name=name: getattr(f, name)(x * w[0])
        for name in """silu gelu sigmoid tanh softplus elu selu mish leaky_relu hardswish hardtanh
        relu6 logsigmoid glu""".split()
    },
    "group_norm": lambda x, w: f.group_norm(x.view(4, 6, -1), 2, w[0, :6], w[1, :6]),
    "repeated_index": lambda x, w: (x * w[0])[[3, 1, 1, 3, 3]].gather(1, w[:5].argsort(1) // 2),
    "embedding": lambda x, w: f.embedding(w.argmax(1) % 24, x * w[0]),
    "losses": lambda x, w: f.cross_entropy(x * w[0], x.argmax(1), reduction="none"),
}
OTHERS = {
    "prod": lambda x, w: (x[:5] / 4 + 1 + w[0] / 9).prod(0),
    "logit": lambda x, w: (x * w[0]).logit(0.01),
    "cumsum": lambda x, w: x.cumsum(1),
    "extremes": lambda x, w: (x / 3).amax(1) + (x / 3).min(1).values + (x / 3).max(),
    "clamp": lambda x, w: torch.maximum((x / 3).clamp(-0.1, 0.7), w[0] / 3),
    "where": lambda x, w: torch.where((x / 3 > 0.1) & (x < 1), x / 3, w[0]),
    "mask": lambda x, w: (x @ x.T / 9).masked_fill(x[:, :24] > 1, -torch.inf).softmax(-1),
    "index": lambda x, w: (x / 3)[[3, 1, 1]].gather(1, w[:3].argsort(1))[w[:3] > 0],
    "index_add": lambda x, w: (x / 3).index_add_(0, w.argmax(1) % 4, w),
    "lerp": lambda x, w: torch.lerp(x, w[0], 0.1).addcmul(x, w[1], value=0.2),
    "fp8": lambda x, w: (x / 3).to(torch.float8_e4m3fnuz).to(x.dtype) @ w.T,
    "in_place": in_place,
    "attention": attention,
    "adam": adam,
    "d_attention": gradient(shared_heads),
    "masked_attention": shared_heads,
    "convolution": convolution,
    "d_convolution": gradient(convolution),
    "rotation": rotation,
    "scatter_reduce": lambda x, w: x.scatter_reduce(0, w.argsort(0) // 4, w.exp(), "mean"),
    "clipping": clipping,
}
REFERENCES = SMOOTH | OTHERS | {f"d_{name}": gradient(each) for name, each in SMOOTH.items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", REFERENCES)
def test_the_rule_tells_rounding_from_a_gain(k, name, dtype):
    reference, operands = (
        REFERENCES[name],
        (k.normal(24, 48, dtype=dtype), k.normal(16, 48, dtype=dtype)),
    )
    actual = reference(*operands)
    verdict = compare(actual, reference, *operands)
    assert verdict.ok, verdict
    gain = 1 + 32 * torch.finfo(dtype).eps
    wrong = tuple(each * gain for each in actual) if isinstance(actual, tuple) else actual * gain
    assert compare(wrong, reference, *operands).status == "fail"


def test_a_row_that_is_masked_everywhere_is_zero(k):
    operands = k.normal(24, 48), k.normal(16, 48)
    actual = shared_heads(*operands)
    actual[0, 1, 0] = 0.01
    assert compare(actual, shared_heads, *operands).worst_index[:3] == (0, 1, 0)


def test_a_sum_rounds_its_terms_to_its_dtype(k):
    x = k.normal(256, 512, dtype=torch.float32)
    assert compare(x.half().sum(-1), lambda x: x.sum(-1, dtype=torch.half), x).ok


def test_an_integer_is_rounded_to_the_float_that_it_meets():
    counts, offset = torch.arange(2049, 2400, 2), torch.full((176,), -2048.0).half()
    assert compare(counts + offset, torch.add, counts, offset).ok


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_may_cancel_far_from_zero(k, training):
    def reference(x):
        mean, variance = x[0].clone(), torch.ones(64)
        return f.batch_norm(x, mean, variance, training=training), mean, variance

    x = 100 + k.normal(64, 64, dtype=torch.float32)
    y, *statistics = reference(x)
    assert compare((y, *statistics), reference, x).ok
    assert compare((y * 1.001, *statistics), reference, x).status == "fail"


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_the_other_fp8_formats_are_exact_and_overflow_as_in_torch(k, dtype):
    def reference(x):
        return x.to(dtype).float()

    x = torch.cat([k.normal(500, dtype=torch.float32), torch.tensor([460, 470, -1e5, torch.inf])])
    assert compare(reference(x), reference, x).ok
    assert compare(x.to(torch.float8_e4m3fnuz).float(), reference, x).status == "fail"


def test_equal_neighbours_are_rounded_when_they_are_interpolated(k):
    def reference(x):
        return f.interpolate(x, size=(7, 7), mode="bilinear")

    x = k.normal(8, 8, 1, 1, dtype=torch.float32).expand(-1, -1, 4, 4)
    assert compare(reference(x), reference, x).ok
    assert compare(reference(x) * 1.0001, reference, x).status == "fail"


def test_a_gradient_may_pass_through_an_empty_slice(k):
    reference = gradient(lambda x, w: torch.cat([(x * w)[:, :8], (x * w)[:, 8:]], -1))
    x, w = k.normal(2, 4, 8)
    assert compare(reference(x, w), reference, x, w).ok
