"""Memory by XLA's analysis of the compiled gradient. The same functions show that deep stacks stay accurate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from accel_opt.backprop import reversible_stack
from accel_opt.graph import T
from benchmarks import memory
from tests.backprop.checks import Dropout, assert_close, normal, value_and_gradients, values_of, weights

pytestmark = pytest.mark.device
WIDTH = 16


@pytest.fixture
def batch(rng):
    """On a GPU, so large that the 32 MiB of workspace for products do not hide the activations."""
    return normal(rng, 2048 if jax.default_backend() == "cpu" else 1 << 19, WIDTH)


def stacked(arrays, period):
    """The arrays of like layers, each kind in one stack, for an oracle that is a scan."""
    return [np.stack(arrays[kind::period]) for kind in range(period)]


def test_recomputing_8_blocks_of_8_layers_takes_a_third_of_the_memory_or_less(batch):
    x = T.fmatrix("x")
    (plain, run_plain), (saving, run) = (
        memory.compile_gradient(x, memory.blocks_of_8(x, WIDTH, 8, saving), batch) for saving in (False, True)
    )
    assert plain >= 3 * saving
    assert_close(run(), run_plain())


@pytest.mark.graphless
def test_a_reversible_stack_of_64_blocks_takes_the_memory_of_8(batch):
    x = T.fmatrix("x")
    shallow, _ = memory.compile_gradient(x, memory.reversible(x, WIDTH, 8, True), batch)
    model = memory.reversible(x, WIDTH, 64, True)
    deep, run = memory.compile_gradient(x, model, batch)
    assert deep <= 1.5 * shallow

    def plain(*params):
        def half_block(state, layer):
            return (state[1], state[0] + jnp.tanh(state[1] @ layer[0] + layer[1])), None

        y1, y2 = jax.lax.scan(half_block, (batch, batch), params)[0]
        return (y1 * y2).mean()

    loss, *gradients = run()
    assert_close([loss, *stacked(gradients, 2)], value_and_gradients(plain, *stacked(values_of(model[1]), 2)), 1e-4)


@pytest.mark.aesara
def test_masks_and_an_extra_inputs_gradient_do_not_pile_up(batch, rng):
    x, w, drop = T.fmatrix("x"), weights(rng, WIDTH, WIDTH), Dropout()

    def size(depth):
        block = (lambda b, side: drop(b @ w), lambda a, side: T.tanh(a * side))
        y1, y2 = reversible_stack([block] * depth, x, x, x @ w)
        return memory.compile_gradient(x, ((y1 * y2).mean(), [w]), batch)[0]

    assert size(16) - size(8) < batch.nbytes  # Kept, they would be 8 more masks and 8 more terms.


@pytest.mark.graphless
def test_a_flow_of_64_layers_takes_the_memory_of_8(batch, rng):
    x = T.fmatrix("x")
    shallow, _ = memory.compile_gradient(x, memory.flow(x, WIDTH, 8, True), batch)
    model = memory.flow(x, WIDTH, 64, True)
    for param in model[1]:
        param.set_value(param.get_value() + normal(rng, *param.get_value().shape, scale=0.02))
    deep, run = memory.compile_gradient(x, model, batch)
    assert deep <= 1.5 * shallow

    def couple(a, b, w1, b1, w2, b2):
        log_scale, shift = jnp.split(jnp.tanh(a @ w1 + b1) @ w2 + b2, 2, axis=1)
        log_scale = 2 * jnp.tanh(log_scale / 2)
        return b * jnp.exp(log_scale) + shift, log_scale.sum(1).mean()

    def four_layers(x, p):
        a, b = jnp.split((x + p[0]) * jnp.exp(p[1]) @ p[2], 2, axis=1)
        b, first = couple(a, b, *p[3:7])
        a, second = couple(b, a, *p[7:])
        return jnp.concatenate([a, b], axis=1), p[1].sum() + jnp.linalg.slogdet(p[2])[1] + first + second

    def plain(*params):
        z, log_dets = jax.lax.scan(four_layers, batch, params)
        return -jax.scipy.stats.norm.logpdf(z).sum(1).mean() - log_dets.sum()

    loss, *gradients = run()
    assert_close([loss, *stacked(gradients, 11)], value_and_gradients(plain, *stacked(values_of(model[1]), 11)), 1e-4)
