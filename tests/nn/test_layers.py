import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats

import accel_opt as ao
from accel_opt import nn
from accel_opt.graph import T, lib
from tests.reference import evaluate


def test_distributions(rng):
    logits, noise = np.tile([0.0, 1, 2], (20_000, 1)), nn.Categorical.noise(rng, (20_000, 3))

    def categorical(logits, noise):
        law = nn.Categorical(logits)
        return law.sample(noise), law.log_prob(law.sample(noise)), law.entropy()

    actions, log_probs, entropy = evaluate(categorical, logits, noise)
    p = scipy.special.softmax(logits[0])
    np.testing.assert_allclose(np.bincount(actions) / 20_000, p, atol=0.015)
    np.testing.assert_allclose([log_probs[0], entropy[0]], [np.log(p[actions[0]]), scipy.stats.entropy(p)])

    def gaussian(mean, log_std, noise):
        law = nn.DiagonalGaussian(mean, log_std)
        return law.sample(noise), law.log_prob(law.sample(noise)), law.entropy()

    mean, log_std, noise = rng.normal(size=(4, 2)), rng.normal(size=2), rng.normal(size=(4, 2))
    actions, log_probs, entropy = evaluate(gaussian, mean, log_std, noise)
    law = scipy.stats.norm(mean, np.exp(log_std))
    np.testing.assert_allclose(actions, mean + np.exp(log_std) * noise)
    np.testing.assert_allclose([log_probs, entropy], [law.logpdf(actions).sum(1), law.entropy().sum(1)], atol=1e-6)


@pytest.mark.parametrize("kind", [nn.Lstm, nn.Gru])
def test_recurrent_layers_start_afresh_with_each_episode(kind, rng):
    layer = kind(3, 2, rng=rng)
    wx, bx, wh, bh = (param.get_value() for param in layer.get_params())
    x, state = rng.normal(size=(2, 4, 3)).astype("float32"), rng.normal(size=(2, layer.state_size)).astype("float32")
    first = np.array([[0, 0, 1, 0], [1, 0, 0, 0]], bool)
    outputs, last = evaluate(layer, x, state, first)
    sigmoid = scipy.special.expit
    for t in range(4):
        state = state * ~first[:, t, None]
        a, b = x[:, t] @ wx + bx, state[:, :2] @ wh + bh
        if kind is nn.Lstm:
            i, f, g, o = np.split(a + b, 4, axis=1)
            cell = sigmoid(f) * state[:, 2:] + sigmoid(i) * np.tanh(g)
            state = np.hstack([sigmoid(o) * np.tanh(cell), cell])
        else:
            r, z, _ = np.split(sigmoid(a + b), 3, axis=1)
            state = z * state + (1 - z) * np.tanh(a[:, 4:] + r * b[:, 4:])
        np.testing.assert_allclose(outputs[:, t], state[:, :2], atol=1e-5)
    np.testing.assert_allclose(last, state, atol=1e-5)


def test_noisy_layer_has_factorized_noise(rng):
    class Stream:
        def normal(self, size, dtype):
            return T.as_tensor(np.float32([4, -9, 1, -16, 0.25]))

    layer, x = nn.NoisyDense(3, 2, rng=rng), rng.normal(size=(4, 3)).astype("float32")
    w, b, w_sigma, b_sigma = (param.get_value() for param in layer.get_params())
    noisy, plain = evaluate(lambda x: [layer(x, Stream()), layer(x)], x)
    expected = x @ (w + w_sigma * np.outer([2, -3, 1], [-4, 0.5])) + b + b_sigma * [-4, 0.5]
    np.testing.assert_allclose([noisy, plain], [expected, x @ w + b], atol=1e-5)


@pytest.mark.graphless
def test_sublayers_are_found_in_nested_collections_and_listed_once(rng):
    net, (a, b, c) = nn.Layer("net"), (nn.Dense(1, 1, rng=rng) for _ in range(3))
    net.blocks, net.heads, net.tied = [(a, [b])], {"policy": {"mean": c}}, a
    assert net.get_params() == [a.W, a.b, b.W, b.b, c.W, c.b]
    net.unordered = {a, b}
    with pytest.raises(TypeError, match="net.unordered keeps layers in a set"):
        net.get_params()


def test_a_masked_action_is_as_if_it_were_not_there():
    logits = T.fmatrix()
    entropy = 5 * nn.Categorical(logits).entropy().sum()
    value, gradient = ao.compile_function([logits], [entropy, lib.grad(entropy, logits)])([[0, -np.inf, np.log(3)]])
    p = np.array([0.25, 0.75])
    first, last = -5 * p * (np.log(p) - p @ np.log(p))
    np.testing.assert_allclose([value, *gradient[0]], [-5 * p @ np.log(p), first, 0, last], rtol=1e-5)


def test_a_padded_convolution(rng):
    layer, x = nn.Conv(2, 3, 3, rng=rng, stride=2, padding=1), rng.normal(size=(2, 2, 5, 4)).astype("float32")
    expected = jax.lax.conv_general_dilated(x, layer.W.get_value(), (2, 2), [(1, 1)] * 2)
    (found,) = evaluate(lambda x: [layer(x)], x)
    np.testing.assert_allclose(found, expected + layer.b.get_value()[:, None, None], atol=1e-5)
