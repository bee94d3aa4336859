"""K-FAC's step against dense solves in numpy, and what it does with bad numbers."""

import importlib

import jax
import numpy as np
import pytest
import safetensors.numpy

import accel_opt as ao
from accel_opt import nn
from accel_opt.graph import RandomStream, T, lib, register_lowering
from accel_opt.graph.library import IS_AESARA, Apply, Op, disconnected_grad
from accel_opt.optim.kfac import KfacLayer, KfacOptimizer
from accel_opt.optim.kfac.factors import damped_spectrum
from tests.optim.kfac import reference
from tests.optim.kfac.reference import ALL_LAYER_OPTIONS, Net, batches
from tests.optim.problems import flat

pytestmark = pytest.mark.device


def trajectory(net, optimizer, data):
    return np.array([(optimizer.optimize(batch), net.values())[1] for batch in data])


def assert_same_state(found, expected, but=()):
    assert found.keys() == expected.keys()
    assert [key for key in found if not np.array_equal(found[key], expected[key])] == list(but)


def named(state, name):
    [key] = [key for key in state if key.endswith(f":kfac/{name}")]
    return key


@pytest.fixture(scope="module")
def compiled():
    net = Net()
    optimizer = net.optimizer(max_nonfinite=3, statistics=True)
    return net, optimizer, optimizer.state_dict()


@pytest.fixture
def fresh(compiled):
    net, optimizer, start = compiled
    optimizer.load_state_dict(start)
    return net, optimizer


def test_cold_and_natural_steps_equal_dense_solves(fresh):
    expected, nus = reference.train(batches(7))
    assert max(nus) < 1
    np.testing.assert_allclose(trajectory(*fresh, batches(7)), expected, atol=2e-6)


def test_every_option_equals_dense_solves():
    options = {"weight_decay": 0.03, "factored_damping": True, "cold_iter": 0, "clip_kl": 0.25, "kfac_update": 3}
    expected, nus = reference.train(batches(7), ALL_LAYER_OPTIONS, **options)
    assert min(nus) < max(nus) == 1
    net = Net(dtype="float64")
    optimizer = net.optimizer(ALL_LAYER_OPTIONS, shared_variables="device", **options)
    np.testing.assert_allclose(trajectory(net, optimizer, batches(7)), expected, atol=1e-10)


def test_many_steps_in_one_call(fresh):
    net, optimizer = fresh
    losses, norms = optimizer.optimize_many([np.stack(column) for column in zip(*batches(4), strict=True)])
    np.testing.assert_allclose(net.values(), reference.train(batches(4))[0][-1], atol=2e-6)
    assert losses.shape == (4,)
    np.testing.assert_array_equal(optimizer.statistics().grad_norm, norms)


@pytest.mark.parametrize("saved_at", [1, 3, 4], ids=["cold", "between decompositions", "before one"])
def test_a_restored_state_continues_exactly(fresh, saved_at):
    net, optimizer = fresh
    data = batches(7)
    trajectory(net, optimizer, data[:saved_at])
    saved = safetensors.numpy.save(optimizer.state_dict())
    expected = trajectory(net, optimizer, data[saved_at:])
    optimizer.load_state_dict(safetensors.numpy.load(saved))
    np.testing.assert_array_equal(trajectory(net, optimizer, data[saved_at:]), expected)


@pytest.mark.parametrize("column", [0, 1], ids=["statistics too", "statistics finite"])
def test_a_dropped_step_leaves_no_trace_in_the_factors(fresh, column):
    net, optimizer = fresh
    for batch in batches(5):
        before, bad = optimizer.state_dict(), [array.copy() for array in batches(1, rows=12)[0]]
        bad[column][3] = np.nan
        optimizer.optimize(bad)
        assert_same_state(optimizer.state_dict(), before, but=["skipped", "skipped_in_a_row"])
        optimizer.optimize(batch)
    np.testing.assert_allclose(net.values(), reference.train(batches(5))[0][-1], atol=2e-6)


def test_bad_statistics_stay_out_of_the_factors_and_in_the_end_stop_the_run(fresh):
    net, optimizer = fresh
    trajectory(net, optimizer, batches(3))
    before, values = optimizer.state_dict(), net.values()
    images, y, noise = batches(1)[0]
    for bad in (np.inf, 1e30):  # The second overflows only once it is squared.
        optimizer.optimize([images, y, noise * bad])
    after = optimizer.state_dict()
    kept = [key for key in after if any(f"kfac/{kind}/" in key for kind in ("factor", "basis", "spectrum"))]
    assert len(kept) == 20 and all(np.array_equal(after[key], before[key]) for key in kept)
    assert (optimizer.steps, optimizer.skipped_steps, optimizer.skipped_statistics) == (5, 0, 2)
    assert np.isfinite(net.values()).all() and (net.values() != values).all()
    with pytest.raises(ao.NonFiniteError, match="statistics were NaN or infinite for 3 batches"):
        optimizer.optimize([images, y, noise * np.nan])
    optimizer.optimize([images, y, noise])


def test_factors_too_large_to_decompose_raise_and_change_nothing(fresh):
    net, optimizer = fresh
    trajectory(net, optimizer, batches(4))
    before = optimizer.state_dict()
    for name in ("factor/4:dense/A", "factor/4:dense/G"):
        before[named(before, name)] *= 1e30
    optimizer.load_state_dict(before)
    with pytest.raises(ao.NonFiniteError, match="no finite decomposition"):
        optimizer.optimize(batches(1)[0])
    assert_same_state(optimizer.state_dict(), before)


def test_an_empty_batch_is_refused_and_changes_nothing(fresh):
    _, optimizer = fresh
    before = optimizer.state_dict()
    with pytest.raises(ValueError, match="batch is empty"):
        optimizer.optimize(batches(1, rows=0)[0])
    assert_same_state(optimizer.state_dict(), before)


def test_degenerate_batches_give_finite_steps_within_the_bound(rng):
    trunk, pi, v = (nn.Dense(n, m, rng=rng, name=name) for n, m, name in [(4, 6, "trunk"), (6, 3, "pi"), (6, 1, "v")])
    x, actions, returns = T.fmatrix("x"), T.ivector("actions"), T.fvector("returns")
    h = T.maximum(trunk(x), 0)
    policy, values = nn.Categorical(pi(h)), v(h)[:, 0]
    loss = T.mean((values - returns) ** 2 / 2 - disconnected_grad(returns - values) * policy.log_prob(actions))
    layers = [trunk, pi, v]
    params = [param for layer in layers for param in layer.get_params()]
    optimizer = KfacOptimizer(0.25, momentum=0, cold_iter=0)
    fisher_loss = nn.fisher_loss(policy, values, noise=RandomStream(0))
    optimizer.initialize([x, actions, returns], loss, None, params, fisher_loss=fisher_loss, layers=layers)
    start = optimizer.state_dict()

    for dead_units, reward_scale in [(0, 1), (3, 1), (6, 1), (0, 1e6), (3, 1e6), (3, 3e18)]:
        optimizer.load_state_dict(start)
        trunk.b.set_value(np.float32([-100] * dead_units + [0.5] * (6 - dead_units)))
        for _ in range(3):
            observations = rng.normal(size=(32, 4))
            observations[:, 0], observations[:, 1] = 7, 0
            before = [np.vstack([layer.W.get_value(), layer.b.get_value()]) for layer in layers]
            optimizer.optimize([observations, rng.integers(3, size=32), (3 + rng.normal(size=32)) * reward_scale / 9])
            state, kl = optimizer.state_dict(), 0
            for number, (layer, old) in enumerate(zip(layers, before, strict=True)):
                step = flat([layer.W.get_value(), layer.b.get_value()]).astype(float) - old.ravel()
                factors = [state[named(state, f"factor/{2 * number}:{layer.W.name}/{n}")].astype(float) for n in "AG"]
                kl += step @ (np.kron(*factors) + 0.01 * np.eye(len(step))) @ step
            # Small gradients need no scaling down, and large ones use the whole of the bound.
            assert (0.998 if reward_scale > 1 else 0) < kl / 0.001 < 1.002, (dead_units, reward_scale)
        assert optimizer.skipped_steps == optimizer.skipped_statistics == 0


def test_factored_damping_of_a_dead_layer_is_the_damping():
    spectrum = jax.jit(lambda *values: damped_spectrum(values, 0.01, factored=True))
    np.testing.assert_allclose(spectrum(np.float32([-1e-7, 1e4]), np.zeros(2, "float32")), [0.01] * 4, rtol=1e-5)


class Witness(Op):
    """The identity. It notes the precision of matrix products in each function that it is compiled into."""

    def __init__(self):
        self.seen = []

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0].copy()


@register_lowering(Witness)
def _witness(op, x):
    op.seen.append(jax.config.jax_default_matmul_precision)
    return x


def test_products_have_full_precision_and_a_vector_is_a_layer(rng):
    """Linear regression with undamped, exact factors is Newton's method: one step reaches least squares."""
    w, b = lib.shared(np.zeros(3, "float32"), "w"), lib.shared(np.float32(0), "b")
    x, y, given, witness = T.ftensor3("x"), T.fmatrix("y"), T.ftensor3(), Witness()
    out = T.dot(given, w) + b
    optimizer = KfacOptimizer(1, momentum=0, cold_iter=0, damping=1e-9, clip_kl=1e9)
    optimizer.initialize(
        [x, y],
        T.mean((out - y) ** 2) / 2,
        None,
        [w, b],
        givens={given: witness(x)},
        fisher_loss=T.mean(out),
        layers=[KfacLayer(w, b)],
    )
    arrays = [rng.normal(size=(5, 4, 3)), rng.normal(size=(5, 4))]
    optimizer.gradients(arrays)  # So that the shapes have been checked, which traces the graph too.
    witness.seen.clear()
    with jax.default_matmul_precision("tensorfloat32"):
        optimizer.optimize(arrays)
    assert witness.seen == ["highest"] * 2
    solution = np.linalg.lstsq(np.c_[arrays[0].reshape(20, 3), np.ones(20)], arrays[1].ravel(), rcond=None)[0]
    np.testing.assert_allclose([*w.get_value(), b.get_value()], solution, atol=1e-5)


@pytest.mark.skipif(not IS_AESARA, reason="PyTensor has no such op")
def test_aesaras_convolution_with_flipped_and_dilated_filters(rng):
    convolve = importlib.import_module("aesara.tensor.nnet.abstract_conv").conv2d
    w, x = lib.shared(np.zeros((1, 2, 3, 2), "float32"), "w"), T.ftensor4("x")
    options = {"border_mode": "half", "subsample": (1, 2), "filter_dilation": (2, 1)}
    out, images = convolve(x, w, **options), rng.normal(size=(3, 2, 6, 5)).astype("float32")
    optimizer = KfacOptimizer(1)
    optimizer.initialize([x], out.mean(), None, [w], fisher_loss=out.mean(), layers=[KfacLayer(w)])
    optimizer.optimize([images])
    # With a filter for each weight, the convolution's output is the patches.
    one_hot = T.as_tensor_variable(np.eye(12, dtype="float32").reshape(12, 2, 3, 2))
    patches = ao.compile_function([x], convolve(x, one_hot, **options))(images).reshape(3, 12, -1)
    expected = np.einsum("bit,bjt->ij", patches, patches) / (3 * patches.shape[2] ** 2)
    state = optimizer.state_dict()
    np.testing.assert_allclose(state[named(state, "factor/0:w/A")], expected, atol=1e-7)
