import jax.numpy as jnp
import numpy as np
import pytest

import accel_opt as ao
from accel_opt.graph import T
from accel_opt.rl.residual import ResidualTrunk
from benchmarks.memory import compile_gradient
from tests.backprop.checks import assert_close, normal, quick_compiles, value_and_gradients, values_of  # noqa: F401

pytestmark = pytest.mark.device


def build(backprop, blocks):
    x = T.fmatrix("x")
    trunk = ResidualTrunk(3, 16, blocks, rng=np.random.default_rng(0), activation=T.tanh, backprop=backprop)
    return x, (trunk(x) ** 2).mean(), trunk


@pytest.mark.parametrize("backprop", ["plain", "recompute", "reversible"])
def test_an_optimizer_gets_the_same_gradient_each_way(backprop, rng):
    x, loss, trunk = build(backprop, 5)
    array, before = normal(rng, 8, 3), values_of(trunk.get_params())
    assert len(before) == 2 + 5 * 4

    def plain(w, b, *rest):
        x1 = x2 = array @ w + b
        for start in range(0, len(rest), 4):
            x1 = x1 + jnp.tanh(x2) @ rest[start] + rest[start + 1]
            x2 = x2 + jnp.tanh(x1) @ rest[start + 2] + rest[start + 3]
        return (jnp.tanh((x1 + x2) / 2) ** 2).mean()

    optimizer = ao.A2cOptimizer(1000, update_method="sgd")  # A step so long that rounding the parameters is no matter.
    optimizer.initialize([x], loss, None, trunk)
    value, _ = optimizer.optimize([array])
    steps = [(old - new) / 1000 for old, new in zip(before, values_of(trunk.get_params()), strict=True)]
    assert_close([value, *steps], value_and_gradients(plain, *before))


@pytest.mark.graphless
def test_each_way_needs_less_memory_than_the_one_before(rng):
    built = [build(backprop, 9) for backprop in ("plain", "recompute", "reversible")]
    batch = normal(rng, 1 << 17, 3)  # So many that a GPU's 32 MiB of workspace for products do not hide them.
    plain, recompute, reversible = (compile_gradient(x, (loss, net.get_params()), batch)[0] for x, loss, net in built)
    assert plain > recompute > reversible


def test_refusals():
    with pytest.raises(ValueError, match="Did you mean 'recompute'"):
        build("recomputed", 2)
    with pytest.raises(ValueError, match="blocks must be an integer of at least 1"):
        build("plain", 0)
