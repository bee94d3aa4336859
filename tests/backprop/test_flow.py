import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import accel_opt as ao
from accel_opt.backprop import ActNorm, AffineCoupling, Flow, FlowLayer, InvertibleLinear
from accel_opt.graph import RandomStream, T, conv2d, lib, softmax
from accel_opt.graph.matrix import inverse_and_log_det
from tests.backprop.checks import Dropout, assert_close, normal, value_and_gradients, values_of, weights

pytestmark = pytest.mark.device


def unsettle(flow, rng):
    """New layers are the identity or a rotation, which would hide most faults."""
    for param in flow.get_params():
        param.set_value(param.get_value() + normal(rng, *param.get_value().shape, scale=0.2))


def loss_by_jacobian(transform, x, *rest, sigma=1.0):
    """The flow's loss with no formula for any log-determinant. ``transform`` takes one example."""

    def one(x, *rest):
        jacobian = jax.jacfwd(transform)(x, *rest).reshape(x.size, x.size)
        return -jax.scipy.stats.norm.logpdf(transform(x, *rest), 0, sigma).sum() - jnp.linalg.slogdet(jacobian)[1]

    return jax.vmap(one)(x, *rest).mean()


def couple(b, out):
    return b * jnp.exp(2 * jnp.tanh(out[: len(b)] / 2)) + out[len(b) :]


def test_gradients_with_dropout_and_context(rng):
    x, context, drop = T.fmatrix("x"), T.fmatrix("context"), Dropout()
    u, v = weights(rng, 1, 6), weights(rng, 6, 4)
    layers = [
        ActNorm(3),
        AffineCoupling(3, net=lambda a, context: drop(T.tanh(a @ u)) @ v, params=[u, v]),
        Flow([InvertibleLinear(3, rng=rng), AffineCoupling(3, flip=True, rng=rng, hidden=[4], context_size=2)]),
    ]
    flow = Flow(layers, sigma=1.5)
    unsettle(flow, rng)
    loss, params = flow.loss(x, context), flow.get_params()
    arrays = normal(rng, 8, 3), normal(rng, 8, 2)
    outputs = [loss, *lib.grad(loss, [x, context, *params]), drop.masks[0]]
    *results, mask = ao.compile_function([x, context], outputs)(*arrays)

    def plain(x, context, shift, log_scale, u, v, w, w1, b1, w2, b2):
        def transform(x, context, mask):
            x = (x + shift) * jnp.exp(log_scale)
            x = jnp.concatenate([x[:1], couple(x[1:], jnp.tanh(x[:1] @ u) * mask @ v)]) @ w
            out = jnp.tanh(jnp.concatenate([x[2:], context]) @ w1 + b1) @ w2 + b2
            return jnp.concatenate([couple(x[:2], out), x[2:]])

        return loss_by_jacobian(transform, x, context, mask, sigma=1.5)

    assert_close(results, value_and_gradients(plain, *arrays, *values_of(params)))


class Squeeze(FlowLayer):
    """Changes the shape: (batch, 1, 4, 2) to (batch, 2, 2, 2)."""

    def forward(self, x):
        return x.reshape((-1, 2, 2, 2)), 0

    def inverse(self, y):
        return y.reshape((-1, 1, 4, 2))


def test_images_through_convolution_attention_and_a_layer_of_ones_own(rng):
    x, filters = T.ftensor4("x"), lib.shared(normal(rng, 2, 1, 3, 3, scale=0.3))

    def net(a):
        maps = conv2d(a, filters, padding=1)
        tokens = maps.reshape((-1, 2, 4))
        attention = softmax((tokens[:, :, :, None] * tokens[:, :, None]).sum(axis=1), axis=-1)
        return (attention[:, None] * tokens[:, :, None]).sum(axis=3).reshape(maps.shape)

    flow = Flow([Squeeze(), ActNorm(2), InvertibleLinear(2, rng=rng), AffineCoupling(2, net=net, params=[filters])])
    unsettle(flow, rng)
    loss, params, array = flow.loss(x), flow.get_params(), normal(rng, 3, 1, 4, 2)
    back, *results = ao.compile_function([x], [flow.inverse(flow.forward(x)[0]), loss, *lib.grad(loss, params)])(array)

    def plain(shift, log_scale, w, filters):
        def transform(x):
            x = (w.T @ ((x.reshape(2, 4) + shift[:, None]) * jnp.exp(log_scale)[:, None])).reshape(2, 2, 2)
            tokens = jax.lax.conv(x[None, :1], filters, (1, 1), "SAME").reshape(2, 4).T
            out = (jax.nn.softmax(tokens @ tokens.T) @ tokens).T.reshape(2, 2, 2)
            return jnp.concatenate([x[:1], couple(x[1:], out)])

        return loss_by_jacobian(transform, array)

    assert_close([back, *results], [array, value_and_gradients(plain, *values_of(params))])


def test_an_optimizer_fits_a_gaussian_and_samples_follow_it(rng):
    mean, covariance = np.array([3, -1]), np.array([[4, 1.6], [1.6, 1]])
    data, x = rng.multivariate_normal(mean, covariance, 2000).astype("float32"), T.fmatrix("x")
    flow = Flow([ActNorm(2), InvertibleLinear(2, rng=rng)], sigma=0.5)
    flow.initialize(data)
    optimizer = ao.A2cOptimizer(0.02, update_method="sgd")
    optimizer.initialize([x], flow.loss(x), None, flow)
    losses, _ = optimizer.optimize_many([np.broadcast_to(data, (300, *data.shape))])
    best = scipy.stats.multivariate_normal(data.mean(0), np.cov(data.T, bias=True))
    assert losses[-1] == pytest.approx(best.entropy(), abs=1e-3)
    samples = ao.compile_function([], flow.sample((40_000, 2), stream=RandomStream(0)))()
    np.testing.assert_allclose(samples.mean(0), best.mean, atol=0.05)  # 5 standard errors
    np.testing.assert_allclose(np.cov(samples.T), best.cov, rtol=0.05)


def test_the_switch_to_ordinary_autodiff_keeps_the_draws_and_needs_no_inverse(rng):
    class Noisy(FlowLayer):
        def forward(self, x):
            return T.sinh(x) + stream.normal(size=(2, 2), dtype="float32"), T.log(T.cosh(x)).sum(axis=1)

        def inverse(self, y):
            assert save_memory
            return T.arcsinh(y - stream.normal(size=(2, 2), dtype="float32"))

    x, outputs = T.fmatrix("x"), []
    for save_memory in (True, False):
        stream = RandomStream(0)
        loss = Flow([Noisy(), Noisy()], save_memory=save_memory).loss(x)
        outputs += [loss, lib.grad(loss, x)]
    results = ao.compile_function([x], outputs)(normal(rng, 2, 2, scale=0.3))
    assert_close(results[:2], results[2:])


def test_initialize_standardizes_at_every_act_norm_and_spares_a_constant_feature(rng):
    data, x = normal(rng, 100, 3) * np.float32([0.01, 50, 0]) + np.float32(7), T.fmatrix("x")
    first = ActNorm(3)
    flow = Flow([first, InvertibleLinear(3, rng=rng), ActNorm(3)])
    flow.initialize(data)
    early, late = ao.compile_function([x], [first.forward(x)[0], flow.forward(x)[0]])(data)
    np.testing.assert_allclose([early.std(0), late.std(0)], [[1, 1, 0], [1, 1, 1]], atol=1e-4)
    np.testing.assert_allclose([early.mean(0), late.mean(0)], 0, atol=1e-4)


def test_a_log_determinant_beyond_float32_and_the_gradient_of_an_inverse(rng):
    w, array = T.fmatrix("w"), 1e4 * np.eye(12, dtype="float32") + normal(rng, 12, 12, scale=1e3)
    inverse, log_det = inverse_and_log_det(w)
    results = ao.compile_function([w], [log_det, lib.grad(inverse[0].sum(), w)])(array)
    assert_close(results, [np.linalg.slogdet(array)[1], jax.jit(jax.grad(lambda w: jnp.linalg.inv(w)[0].sum()))(array)])


def test_refusals(rng):
    x, drop = T.fmatrix("x"), Dropout()

    class Unsummed(Squeeze):
        def forward(self, x):
            return x, x

    class DrawsBackwards(Squeeze):
        def forward(self, x):
            return x, 0

        def inverse(self, y):
            return drop(y)

    with pytest.raises(ValueError, match=r"layers\[0\] \(Unsummed\) has 2 axes"):
        Flow([Unsummed()]).loss(x)
    with pytest.raises(ValueError, match="0 random draws in forward and 1 in inverse"):
        Flow([DrawsBackwards()]).loss(x)
    with pytest.raises(TypeError, match=r"layers\[0\] must be a FlowLayer"):
        Flow([T.tanh])
    with pytest.raises(ValueError, match="a batch axis and a feature axis"):
        Flow([ActNorm(2)]).loss(x[0])
    with pytest.raises(ValueError, match="1 that are not finite"):
        Flow([ActNorm(2)]).initialize([[1, np.nan]])
    with pytest.raises(TypeError, match="needs rng"):
        AffineCoupling(2)
    with pytest.raises(TypeError, match="no get_params"):
        AffineCoupling(2, net=lambda a: a)
