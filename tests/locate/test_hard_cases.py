"""Programs whose tensors do not stand one to one for the reference's."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch.nn.functional import linear

from ipuverify import capture
from ipuverify._diagnosis.locate import locate


def drawn(*shapes, dtype=torch.float16):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=generator) for shape in shapes]
    return [
        (each / each.shape[-1] ** 0.5 if i else each).to(dtype) for i, each in enumerate(tensors)
    ]


X, UP, DOWN, BIAS = drawn((12, 32), (48, 32), (32, 48), (48,))


def mlp(x):
    return linear(torch.tanh(linear(x, UP) + BIAS / 8), DOWN)


def test_a_product_before_its_bias_is_not_taken_for_the_one_after():
    up = linear(X, UP) + BIAS / 8
    assert locate({"up": up, "y": linear(up.tanh(), DOWN)}, mlp, X).ok


def test_a_tensor_that_is_only_like_one_of_the_references_is_no_fault():
    """The program adds the bias in two halves, and so has a sum that the reference never makes."""
    half = linear(X, UP) + BIAS / 16
    assert locate({"half": half, "y": linear((half + BIAS / 16).tanh(), DOWN)}, mlp, X).ok


def test_a_small_fault_is_found_though_the_next_sum_drowns_it():
    y = mlp(X) * 1.004
    found = locate({"up": linear(X, UP), "y": y, "sum": y + 50 * X}, lambda x: mlp(x) + 50 * x, X)
    assert [each.name for each in found.faults] == ["y"]


def test_a_factor_that_is_applied_earlier_is_a_note_and_one_that_stays_is_a_fault():
    def reference(x):
        return linear(linear(x, UP), DOWN) / 4

    up = linear(X, UP / 4)
    found = locate({"up": up, "y": linear(up, DOWN)}, reference, X)
    assert found.ok and "is 0.25 times the reference's" in found.notes[0]
    found = locate({"up": up, "y": linear(up, DOWN) / 4}, reference, X)
    assert found.status == "fail"


def test_a_gross_fault_after_which_nothing_pairs_is_the_first_unexplained_tensor():
    up = linear(X, UP) + BIAS / 8
    wrong = (7 * up).cos()
    found = locate({"up": up, "wrong": wrong, "y": linear(wrong, DOWN)}, mlp, X)
    assert found.status == "fail" and found.faults[0].name == "wrong"
    assert found.faults[0].last_good.name == "up"


@pytest.mark.parametrize(("gain", "faults"), [(1, []), (1.004, ["sines"])])
def test_a_stored_table_may_differ_by_rounding_and_by_no_more(gain, faults):
    angles = torch.arange(12.0)[:, None] * 100 ** -torch.linspace(0, 1, 32)
    table, theirs = angles.sin(), (angles.double().sin() * gain).half()
    found = locate({"sines": theirs, "y": X * theirs}, lambda x: x * table.half(), X)
    assert [each.name for each in found.faults] == faults and found.ok == (not faults)


LAYOUTS = {
    "shards": lambda y: y.unflatten(1, (4, 12)).transpose(0, 1),
    "2d_mesh": lambda y: y.view(2, 6, 3, 16).permute(2, 0, 1, 3).reshape(6, 6, 16),
    "heads_first": lambda y: y.view(12, 2, 3, 8).permute(1, 2, 3, 0),
    "padded_vocabulary": lambda y: torch.stack(torch.cat([y, 0 * y[:, :12]], 1).split(20, 1)),
    "interleaved": lambda y: y.view(12, 3, 2, 2, 4).permute(2, 0, 3, 1, 4).reshape(2, 12, 24),
    "fused": lambda y: torch.stack([torch.cat([X[:, :8], each], 1) for each in y.chunk(2, 1)]),
    "repeated_heads": lambda y: y.view(12, 3, 16).transpose(0, 1).repeat_interleave(2, 0),
    "padded_rows": lambda y: torch.cat([y, y.flip(1)[:5]])[None],
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_result_is_judged_in_any_layout(layout):
    def status(y):
        return locate({"y": layout(y)}, linear, X, UP, replica_axis=0).status

    right, one_element, one_shard = (linear(X, UP) for _ in range(3))
    one_element[5, 17] += 0.05
    one_shard[:, 24:] = one_shard[:, 24:].roll(1, 0) * 0.3 + X[:, :24]
    assert status(right) == "pass"
    assert status(right * 1.004) == status(one_element) == "fail"
    assert status(one_shard) != "pass"


@pytest.mark.parametrize(
    "wrong",
    [lambda y: y * 1.01, torch.zeros_like, lambda y: torch.cat([y[:3], y[3:].flip(1)])],
    ids=["gain", "zeros", "most_rows"],
)
def test_every_copy_is_judged_and_the_wrong_one_is_named(wrong):
    y = linear(X, UP)
    (fault,) = locate({"y": torch.stack([y, y, wrong(y), y])}, linear, X, UP, replica_axis=0).faults
    assert fault.replicas == (2,) and "replicas disagree" in fault.looks[-1]


def test_data_parallel_groups_each_hold_their_own_rows():
    groups = linear(X, UP).view(2, 1, 6, 48).repeat(1, 2, 1, 1).flatten(0, 1)
    assert locate({"y": groups}, linear, X, UP, replica_axis=0).ok
    groups[3] *= 1.01
    assert locate({"y": groups}, linear, X, UP, replica_axis=0).faults[0].replicas == (3,)


def test_partial_sums_are_passed_over_for_their_total():
    parts = torch.stack([linear(x, w) for x, w in zip(X.chunk(2, 1), UP.chunk(2, 1), strict=True)])
    dump = {"partial": parts, "total": parts.sum(0).expand(2, -1, -1)}
    assert locate(dump, linear, X, UP, replica_axis=0).ok


def test_some_rows_of_the_result_pass_with_a_note_and_some_columns_do_not():
    found = locate({"last": linear(X, UP)[-1]}, linear, X, UP)
    assert found.ok and "only 8% of the rows" in found.notes[0]
    assert locate({"shard": linear(X, UP)[:, :24]}, linear, X, UP).status == "inconclusive"


def test_a_token_is_judged_as_a_result():
    def choose(x):
        return linear(x, UP).argmax(-1)

    dump = {"logits": linear(X, UP), "tokens": choose(X).int()}
    assert locate(dump, choose, X).ok
    found = locate(dump | {"tokens": dump["tokens"].roll(1)}, choose, X)
    assert [each.name for each in found.faults] == ["tokens"]


def test_a_reference_that_works_in_place_is_followed_through_a_fault():
    def reference(x):
        y = linear(x, UP)
        y += BIAS
        y.mul_(y.sigmoid())
        return linear(y, DOWN)

    up = linear(X, UP) * 1.01
    gated = (up + BIAS) * (up + BIAS).sigmoid()
    dump = {"up": up, "biased": up + BIAS, "gated": gated, "y": linear(gated, DOWN)}
    assert [each.name for each in locate(dump, reference, X).faults] == ["up"]


def test_the_references_tensors_are_let_go_as_it_runs():
    made, alive, dump, x = [], [], {}, X

    def reference(x):
        for _ in range(12):
            x = x + mlp(x)
            made.append(weakref.ref(x.untyped_storage()))
        gc.collect()
        alive.extend(each for each in made if each() is not None)
        return x

    for layer in range(12):
        x = dump[f"layers.{layer}"] = x + mlp(x)
    assert locate(dump, reference, X).ok
    assert len(alive) <= 2


def test_a_sum_may_take_its_terms_in_another_order():
    """The program's partial sum is large, where the reference's and the total are small."""
    a, b, c = 100 * X, -100 * X + X.roll(1, 0), X.flip(0)
    with capture() as captured:
        import popxl

        ir = popxl.Ir()
        with ir.main_graph:
            first, second, third = (popxl.variable(each.numpy()) for each in (a, b, c))
            y = first + third + second
            popxl.ops.host_store(popxl.d2h_stream(y.shape, y.dtype), y)
        with popxl.Session(ir, "ipu_hw") as session:
            session.run()
    assert locate(captured, lambda a, b, c: a + b + c, a, b, c).ok


def attend(x, keys):
    later = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
    k = linear(x, keys)
    return (x @ k.T).masked_fill(later, -torch.inf).softmax(-1) @ k


def decoded(x, keys, *, lag):
    """Runs `attend` a token at a time, over a cache that has more slots than there are tokens."""
    with capture() as captured:
        import popxl
        from popxl import ops

        ir = popxl.Ir()
        with ir.main_graph, popxl.in_sequence():
            tokens, places = (
                popxl.h2d_stream((1, 32), popxl.float16),
                popxl.h2d_stream((), popxl.int32),
            )
            token, place = ops.host_load(tokens), ops.host_load(places)
            cache = popxl.variable(np.zeros((12, 32)), popxl.float16, name="cache")
            key = token @ popxl.variable(keys.numpy().T, name="keys")
            ops.dynamic_update_(cache, place, key, [0], [1], True)
            hidden = ops.greater(popxl.constant(np.arange(12), popxl.int32), place + lag)
            scores = token @ cache.T + ops.cast(hidden, popxl.float16) * -1e4
            y = ops.softmax(scores, -1) @ cache
            ops.host_store(popxl.d2h_stream(y.shape, y.dtype), y)
        with popxl.Session(ir, "ipu_hw") as session:
            for i, row in enumerate(x.numpy()):
                session.run({tokens: row[None], places: np.array(i, np.int32)})
    return captured


def test_steps_over_a_cache_are_paired_with_a_reference_that_takes_all_tokens_at_once():
    x, keys = X[:9] / 2, UP[:32]
    found = locate(decoded(x, keys, lag=0), attend, x, keys)
    assert found.ok and found.paired_ops >= 4 * len(x)
    assert "line:      scores = " in str(locate(decoded(x, keys, lag=1), attend, x, keys))


@pytest.mark.parametrize("summed", [True, False])
def test_gradients_are_paired_through_a_loss_scale(example, port, summed):
    model, module = example()[0].layers[0].mlp, port()
    x, dy = drawn((12, 64), (12, 64))
    with capture() as captured:
        import popxl
        import popxl_addons as addons

        ir = popxl.Ir(replication=2)
        with ir.main_graph, popxl.in_sequence():
            given = popxl.variable(x.numpy(), name="x")
            factories, graph = module.MLP(example()[0].sizes).create_graph(given)
            backward, variables = addons.autodiff(graph), factories.init()
            forward = graph.bind(variables).call_with_info(given)
            # The forward sum's own gradient is a sum too, which the half makes up for.
            scaled = popxl.variable(dy.numpy() * 64, name="dy") * 0.5
            saved = backward.grad_graph_info.inputs_dict(forward)
            dx = backward.call(scaled, args=saved)[0]
            addons.host_store((module.replicated_all_reduce(dx) if summed else dx) / 64)
        with popxl.Session(ir, "ipu_hw") as session:
            for name, axis in (("gate", 1), ("up", 1), ("down", 0)):
                weight = getattr(model, name).weight.detach().half().numpy().T
                session.write_variable_data(variables[name].weight, module.shard(weight, 2, axis))
            session.run()

    def gradient(x, dy):
        return torch.autograd.grad(model(x.requires_grad_()), x, dy)

    found = locate(captured, gradient, x, dy)
    assert found.ok == summed
    assert sum(pair.op.startswith("the gradient of") for pair in found.pairs) >= 3
    assert summed or found.faults[0].last_good.op.startswith("the gradient of")


def test_a_right_tensor_is_not_blamed_for_being_like_the_result():
    def capped(x):
        return linear(x, UP).tanh()

    up = linear(X, UP)
    assert locate({"up": up, "y": up.tanh()[-1:]}, capped, X).ok
    assert [each.name for each in locate({"up": up, "y": up * 0}, capped, X).faults] == ["y"]
    assert [each.name for each in locate({"up": up}, capped, X).faults] == ["up"]


@pytest.mark.parametrize(("gain", "status"), [(1, "inconclusive"), (1.01, "fail")])
def test_a_data_parallel_step_is_judged_up_to_its_loss(gain, status):
    x, w = drawn((12, 32), (32, 48), dtype=torch.float32)
    x[6:] *= 1.05
    with capture() as captured:
        import popxl
        from popxl import ops

        def forward(x, w):
            y = x @ w
            return ops.mean(y * y)

        ir = popxl.Ir(replication=2)
        with ir.main_graph:
            feed = popxl.h2d_stream((6, 32), popxl.float32)
            operands = ops.host_load(feed), popxl.variable(w.numpy() * gain)
            graph = ir.create_graph(forward, *operands)
            backward = popxl.transforms.autodiff(graph, grads_required=graph.inputs[1:])
            call = ops.call_with_info(graph, *operands)
            seed = popxl.constant(1.0, popxl.float32)
            (dw,) = ops.call(backward.graph, seed, inputs_dict=backward.inputs_dict(call))
            for each in (call.outputs[0], ops.collectives.replicated_all_reduce(dw, "mean")):
                ops.host_store(popxl.d2h_stream(each.shape, each.dtype), each)
        with popxl.Session(ir, "ipu_hw") as session:
            session.run({feed: x.view(2, 6, 32).numpy()})

    def step(x, w):
        loss = (x @ w.requires_grad_()).square().mean()
        return loss, *torch.autograd.grad(loss, w)

    found = locate(captured, step, x, w)
    assert found.status == status and "data-parallel" in found.notes[0]
