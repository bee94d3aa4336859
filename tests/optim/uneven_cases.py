"""Batches of changing, unequal lengths, for test_uneven.py. The same steps run on ranks, on devices, and on one."""

import logging

import jax
import numpy as np

import accel_opt as ao
from accel_opt.graph import T, lib
from tests.optim.problems import Regression, batches, flat

jax.config.update("jax_default_matmul_precision", "highest")
#: For each step, the rows of four ranks. Some shapes come back, and some are new to one rank alone.
ROWS = [[3, 3, 3, 3], [3, 5, 0, 1], [0, 3, 3, 1], [3, 5, 3, 3], [3, 3, 3, 3]]


def steps(strategy, rank=0, size=1):
    """The priorities of each step, and the parameters after all ways to step."""
    problem, found = Regression(), []
    options = {"update_method": "sgd", "grad_norm_clip": 2, "shared_variables": "device"}
    optimizer = ao.DqnOptimizer(0.05, strategy=strategy, **options)
    optimizer.initialize(problem.inputs, problem.loss, problem, problem.errors)
    own = []
    for rows, batch in zip(ROWS, batches(len(ROWS), 14), strict=True):
        ends = np.cumsum([0, *rows])[:: 4 // size]
        own.append([array[ends[rank] : ends[rank + 1]] for array in batch])
    for batch in own:
        if rank:  # Where a call stands must not matter.
            found.append(optimizer.optimize(batch)[0])
        else:
            found += [optimizer.optimize(batch)[0]]
    problem.params[1].set_value(np.ones(5, np.float32))
    found += [optimizer.optimize(batch, wait=False)[0] for batch in own[:3]]
    for batch in own[:2]:
        found += list(optimizer.optimize_many([np.stack([array] * 2) for array in batch])[0])
    pure = optimizer.learner()
    state = pure.init()
    for batch in own[:2]:
        state, (priorities, _) = pure.step(state, batch)
        found.append(priorities)
    pure.commit(state)
    return {"priorities": [np.asarray(x).tolist() for x in found], "params": problem.values().tolist()}


def warnings_of(call):
    records, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: records.append(record.getMessage())
    logging.getLogger("accel_opt").addHandler(handler)
    return call(), records


def case_steps(world):
    return warnings_of(lambda: steps(ao.Sync(transport="xla", sharded=world.size == 4), world.rank, world.size))


def case_other_constants(world):
    """Rank r's gradient is r + 1, by a constant in a function that holds the sum too."""
    w, x = lib.shared(np.zeros(2, "float32")), T.fvector()
    optimizer = ao.A2cOptimizer(1.0, update_method="sgd", strategy=ao.Sync(transport="xla"))
    optimizer.initialize([x], w.sum() * x.mean(), None, [w])
    pure = optimizer.learner()
    step = pure.jit(lambda state: pure.step(state, [np.full(1, world.rank + 1, np.float32)])[0])
    return warnings_of(lambda: flat([step(pure.init()).params]).tolist())
