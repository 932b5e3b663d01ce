"""Each gradient rule against central differences of the forward graph, and the SDK's own rules."""

import numpy as np
import popart
import popxl
import popxl_addons as addons
import pytest
from numpy.testing import assert_array_equal
from popxl import ops
from popxl.ops import collectives
from popxl_addons.ops import replicated_all_reduce_TP as tp
from popxl_addons.ops.cross_entropy_sharded_loss import cross_entropy_sharded_loss
from popxl_addons.ops.layer_norm_distributed import layer_norm_distributed
from popxl_addons.ops.rotary_pos_embed import rotary_pos_embed, trig_table_constants

from ipuverify._device.emulator import KnownDefectWarning

STEP = 1e-5
ALLOWED = 1000 * STEP**2  # a central difference errs by the square of its step

UNARY = "abs cos exp gelu geluerf negate relu sin swish tanh sum mean max min prod l2 logsumexp"
RULES = {
    **{name: (getattr(ops, name), (2, 3)) for name in UNARY.split()},
    **{name: (getattr(ops, name), (2, 1, 3), (4, 1)) for name in ("add", "sub", "mul", "div")},
    "sqrt": (lambda x: ops.sqrt(x * x + 1), (3,)),
    "log": (lambda x: ops.log(x * x + 1), (3,)),
    "pow": (lambda x, e: ops.pow(x * x + 1, e), (2, 3), (3,)),
    "maximum": (lambda a, b: ops.maximum(a, b), (2, 3), (3,)),
    "clip": (lambda x: ops.clip(x, -1, 1), (9,)),
    "where": (lambda a, b: ops.where(ops.greater(a, b), a * a, b), (2, 3), (3,)),
    "mean of an axis": (lambda x: ops.mean(x, 1), (2, 3, 2)),
    "softmax": (lambda x: ops.softmax(x, 0), (3, 2)),
    "logsumexp of an axis": (lambda x: ops.logsumexp(x, 0), (3, 2)),
    "rotary": (
        lambda x: rotary_pos_embed(x, *trig_table_constants(2, 4, 9, x.dtype), 4),
        (1, 2, 1, 6),
    ),
    "cross entropy": (lambda x: cross_entropy_sharded_loss(x, popxl.constant([2, 0])), (2, 3)),
    "matmul": (ops.matmul, (2, 3, 4), (4, 2)),
    "batched matmul": (ops.matmul, (2, 1, 2, 3), (3, 3, 2)),
    "vector matmul": (ops.matmul, (3,), (3, 2)),
    "views": (lambda x: x.transpose((2, 0, 1)).reshape((4, 3))[1:, ::-1], (2, 3, 2)),
    "concat": (lambda a, b: ops.concat([a, b, a], 1), (2, 1), (2, 3)),
    "gather": (lambda x: ops.gather(x, popxl.constant([2, 0, 2]), 1), (2, 3)),
    "dynamic slice": (lambda x: ops.dynamic_slice(x, popxl.constant([1]), [0], [2], True), (4, 2)),
    "layer norm": (ops.layer_norm, (2, 5), (5,), (5,)),
    "group norm": (lambda x, w, b: ops.group_norm(x, w, b, 2), (2, 4, 3), (4,), (4,)),
    "call": (lambda x: ops.call(popxl.gir().create_graph(ops.swish, x), x * x)[0], (3,)),
}


def gradients(function):
    """A builder from `(dy, *inputs)` to the inputs' gradients."""

    def build(dy, *inputs):
        graph = popxl.gir().create_graph(lambda *xs: function(*xs), *inputs)
        info = popxl.transforms.autodiff(graph)
        forward = ops.call_with_info(graph, *inputs)
        return ops.call(info.graph, dy, inputs_dict=info.inputs_dict(forward))

    return build


@pytest.fixture
def run64(run, monkeypatch):
    """Runs in float64, where differences are accurate. It includes a norm's float32 moments."""
    monkeypatch.setattr("ipuverify._device.emulator.norms.FLOAT", np.dtype(float))
    monkeypatch.setattr("popxl.utils.downcast_np_dtypes", {np.dtype("i8"): np.dtype("i4")})
    return run


def slopes(run, function, dy, inputs):
    """The gradients of sum(dy * y) over all replicas, by central differences."""
    for x in inputs:
        slope = np.empty_like(x)
        for at in np.ndindex(x.shape):
            centre, ends = x[at], []
            for step in (STEP, -STEP):
                x[at] = centre + step
                ends.append((dy * run(function, *inputs)).sum())
            x[at], slope[at] = centre, (ends[0] - ends[1]) / (2 * STEP)
        yield slope


@pytest.mark.filterwarnings("ignore:.*softmax spans")
@pytest.mark.parametrize("name", RULES)
def test_a_rule_gives_the_slope_of_its_op(run64, rng, name):
    function, *shapes = RULES[name]
    inputs = [rng.uniform(0.5, 2, (1, *s)) * rng.choice([-1, 1], (1, *s)) for s in shapes]
    dy = rng.normal(size=run64(function, *inputs).shape)
    actual = run64(gradients(function), dy, *inputs)
    for got, slope in zip(actual, slopes(run64, function, dy, inputs), strict=True):
        assert slope.any()
        np.testing.assert_allclose(got, slope, rtol=0, atol=ALLOWED)


def test_the_distributed_norms_input_gradient_leaves_out_the_gain(run64, rng):
    dy, x, gain = rng.normal(size=(2, 2, 3)), rng.normal(size=(2, 2, 3)), np.full((2, 3), 2.0)
    inputs = [x, gain, rng.normal(size=(2, 3))]
    with pytest.warns(KnownDefectWarning, match="leaves out the gain"):
        dx, *rest = run64(gradients(layer_norm_distributed), dy, *inputs)
    expected = slopes(run64, layer_norm_distributed, dy, inputs)
    for got, slope in zip([2 * dx, *rest], expected, strict=True):
        np.testing.assert_allclose(got, slope, rtol=0, atol=ALLOWED)


X, DY = np.float32([[1, 2], [10, 20]]), np.float32([[3, 4], [30, 40]])


@pytest.mark.parametrize(
    ("function", "y", "dx"),
    [
        (tp.replicated_all_reduce, [[11, 22]] * 2, [[33, 44]] * 2),
        (tp.replicated_all_reduce_identical_inputs, X, [[33, 44]] * 2),
        (tp.replicated_all_reduce_identical_grad_inputs, [[11, 22]] * 2, DY),
    ],
)
def test_each_all_reduce_sums_in_its_own_passes(run, function, y, dx):
    assert_array_equal(run(function, X), y)
    assert_array_equal(run(gradients(function), DY, X)[0], dx)


def test_a_gathers_gradient_is_the_local_slice_unsummed(run):
    (dx,) = run(gradients(collectives.replicated_all_gather), DY, X[:, :1].copy())
    assert dx.tolist() == [[3], [40]]


def test_a_slices_gradient_is_a_gather(run):
    (dx,) = run(gradients(collectives.replicated_slice), DY, np.tile(X, 2))
    assert dx.tolist() == [[3, 4, 30, 40]] * 2


def test_a_plain_all_reduce_multiplies_a_weights_gradient_by_the_shard_count(run, rng):
    x, weight = (rng.integers(-9, 9, (4, *s)).astype(np.float32) for s in ((2, 3), (3, 5)))
    dy = rng.integers(-9, 9, (1, 2, 5)).astype(np.float32).repeat(4, 0)
    _, actual = run(gradients(lambda x, w: tp.replicated_all_reduce(x @ w)), dy, x, weight)
    assert_array_equal(actual, 4 * x.swapaxes(1, 2) @ dy)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (collectives.replicated_all_reduce, "no gradient"),
        (collectives.replicated_reduce_scatter, "only when it is a plain slice"),
        (ops.swish_, "modifying op"),
    ],
)
def test_an_op_without_a_gradient_is_refused(run, function, words):
    with pytest.raises(popart.popart_exception, match=words):
        run(gradients(function), DY, X)


def test_detach_stops_a_gradient(run):
    assert_array_equal(run(gradients(lambda x: x * x.detach()), DY, X)[0], DY * X)


def test_a_half_gradient_has_the_ipus_arithmetic(run):
    dy, x = np.float16([[60000]]), np.float16([[1]])
    assert run(gradients(lambda x: x * 2), dy, x)[0].item() == 65504


class Scale(addons.Module):
    def build(self, x):
        return x * self.add_variable_input("weight", lambda: np.full(x.shape, 5), x.dtype)


def test_addons_accumulates_a_running_mean_under_recomputation(run):
    def build(dy, x):
        factories, graph = Scale().create_graph(x)
        state, backward = addons.autodiff_with_accumulation(
            graph, graph.args.tensors, grads_required=graph.graph.inputs[:1]
        )
        backward = addons.recompute_graph(backward)
        weights, means = factories.init(), state.init_zero()
        for t in (x, x * 3):
            saved = backward.grad_graph_info.inputs_dict(graph.bind(weights).call_with_info(t))
            (dx,) = backward.bind(means).call(dy, args=saved)
        return dx, means.accum.weight

    dx, mean = run(build, DY, X)
    assert_array_equal(dx, 5 * DY)
    assert_array_equal(mean, 2 * DY * X)


@pytest.mark.parametrize("shards", [1, 2])
def test_batch_serialisation_keeps_each_step_and_row_apart(run, rng, shards):
    """Two layers share one graph, and three micro-batches pass through both and back."""

    def build(dy, x):
        factories, graph = Scale().create_graph(x[0])
        inner, weights = graph.graph, factories.init()
        state, backward = addons.autodiff_with_accumulation(
            graph, graph.args.tensors, grads_required=inner.inputs[:1]
        )
        group = popxl.gir().replica_grouping(group_size=shards)
        xs, dxs = (addons.batch_serial_buffer(x[0], 3, 3, g) for g in (group, None))
        loads = {inner.inputs[0]: (xs, 0, group), backward.graph.inputs[0]: (dxs, 1)}
        stores = {inner.outputs[0]: (xs, 1, group), backward.graph.outputs[0]: (dxs, 0)}
        there, back = addons.batch_serialise_fwd_and_grad(
            graph, backward, graph.args, 3, loads, {}, stores, rows=2, io_mode="compute"
        )
        for step in range(3):
            piece = collectives.replica_sharded_slice(x[step], group) if shards > 1 else x[step]
            ops.remote_store(xs, step, piece)
            ops.remote_store(dxs, 2 * 3 + step, dy[step])
        for row in (0, 1):
            there.graph.bind(weights).call(row)
        means = []
        for row in (1, 0):
            bound = state.init_zero()
            bound.update(weights)
            back.graph.bind(bound).call(row)
            means.append(bound.accum.weight)
        return ops.concat([ops.remote_load(dxs, step) for step in range(3)]), *means

    dy, x = rng.integers(-9, 9, (2, 1, 3, 4)).astype(np.float32).repeat(2, 1)
    dx, *means = run(build, dy, x)
    assert_array_equal(dx, 25 * dy.reshape(2, -1))
    for mean in means:
        assert_array_equal(np.rint(3 * mean), (5 * dy * x).sum(1))
