"""A whole training loop in one compiled call, for several learning rates at once: `python examples/learner_scan.py`.

The loss is a graph, and the loop is your own JAX code.
"""

import jax
import jax.numpy as jnp
import numpy as np

import accel_opt as ao
from accel_opt.graph import T

rng = np.random.default_rng(0)
hidden, head = ao.nn.Dense(1, 32, rng=rng), ao.nn.Dense(32, 1, rng=rng)
x, y = T.fmatrix("x"), T.fmatrix("y")
prediction = head(T.tanh(hidden(x)))

opt = ao.A2cOptimizer(0.01, update_method="adam", grad_norm_clip=1)
opt.initialize([x, y], T.mean((prediction - y) ** 2), None, hidden.get_params() + head.get_params())
pure = opt.learner()


def train(rate: jax.Array) -> tuple:
    def step(state: tuple, key: jax.Array) -> tuple:
        points = jax.random.uniform(key, (64, 1), minval=-3, maxval=3)
        state, (loss, _) = pure.step(state, [points, jnp.sin(points)], rate=rate)
        return state, loss

    state, losses = jax.lax.scan(step, pure.init(), jax.random.split(jax.random.key(0), 2000))
    return state, losses[-100:].mean()


rates = jnp.array([1e-4, 1e-3, 1e-2])
states, losses = jax.jit(jax.vmap(train))(rates)
for rate, loss in zip(rates, losses, strict=True):
    print(f"rate {rate:g}: loss {loss:.5f}")

pure.commit(jax.tree.map(lambda array: array[losses.argmin()], states))
print(f"After {opt.steps} steps, sin(1.5) is {ao.compile_function([x], prediction)([[1.5]]).item():.3f}")
