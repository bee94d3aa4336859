"""The four stages of a step, with a change to the gradient between them: `mpirun -n 2 python examples/four_stages.py`.

Each rank keeps only the signs of its gradient, so the ranks vote, and a few wild targets cannot outvote the rest.
"""

import jax.numpy as jnp
import numpy as np

import accel_opt as ao
from accel_opt.graph import T, lib

w, x, y = lib.shared(np.zeros(3, "float32"), "w"), T.fmatrix("x"), T.fvector("y")
opt = ao.A2cOptimizer(0.05, update_method="sgd")
opt.initialize([x, y], T.mean((x @ w - y) ** 2), None, [w], lr_mult=ao.schedules.linear(steps=500))
pure = opt.learner()


@pure.jit
def step(state: tuple, arrays: list) -> tuple:
    state, grad, _ = pure.gradient(state, arrays)
    grad = grad._replace(vector=jnp.sign(grad.vector))
    state, grad = pure.all_reduce(state, grad)
    state, chunk, _ = pure.update(state, grad)
    return pure.copy_params(state, chunk)


state, rng = pure.init(), np.random.default_rng(opt.worker)
for _ in range(500):
    rows = rng.normal(size=(8, 3))
    state = step(state, [rows, rows @ [1, -2, 3] + np.where(rng.random(8) < 0.01, 1e6, 0)])
pure.commit(state)
if ao.world().rank == 0:
    print("w =", w.get_value().round(1))
opt.close()
