"""What each rank does for test_battery.py: the same cases on every transport, sharded and not.

Regression has 26 parameters, which do not divide among 3 or 4 ranks, and the others have 5.
"""

import contextlib
import itertools
import os

import jax
import numpy as np
import safetensors.numpy

import accel_opt as ao
from tests.optim.problems import Regression, batches, flat, linear
from tests.ranks import message_of, two_nodes

jax.config.update("jax_default_matmul_precision", "highest")

# How 12 rows are dealt out: unevenly, so that an unweighted mean would show. Of four ranks, one gets none.
CUTS = {2: [3], 3: [2, 7], 4: [1, 4, 4]}
ADAM = {
    "update_method": "adam",
    "update_method_args": {"epsilon_after_correction": True, "weight_decay": 0.01},
    "grad_norm_clip": 0.5,
    "statistics": True,
    "shared_variables": "device",
}
SCHEDULE = ao.schedules.linear(steps=12)
# bfloat16 holds neither this gradient nor a third of it.
AWKWARD = 1 + 3 * 2**-10


def adam_epochs(world, **options):
    """Two epochs of three minibatches. The last rank's rows count double."""
    problem = Regression(seed=world.rank)
    epochs = {"kind": ao.PpoOptimizer, "epochs": 2, "minibatch_size": 12 // world.size, "shuffle": False}
    with problem.optimizer(strategy=ao.Sync(**options), lr_mult=SCHEDULE, **epochs, **ADAM) as optimizer:
        arrays = [array[world.rank :: world.size] for array in batches(1, rows=36)[0]]
        _, norms = optimizer.optimize(arrays, weight=1 + (world.rank == world.size - 1))
        statistics, held = optimizer.statistics(), optimizer._started.rule_state.value
    return {
        "params": problem.values(),
        "norms": norms,
        "grad_norms": list(statistics.grad_norms.values()),
        "step_norms": list(statistics.step_norms.values()),
        "moments": flat(value for key, value in optimizer.state_dict().items() if key.startswith("adam/m")),
        "held": held["m"].size,
        "transport": optimizer.transport,
    }


def sgd_steps(world, **options):
    """Uneven rows; then a step with a NaN on one rank, one with that rank masked, and one with no weight at all."""
    problem = Regression(seed=world.rank)
    optimizer = problem.optimizer(update_method="sgd", strategy=ao.Sync(**options))
    shares = [[np.split(array, CUTS[world.size])[world.rank] for array in batch] for batch in batches(4)]
    for arrays in shares[:3]:
        optimizer.optimize(arrays)
    x, y = shares[3]
    spoilt = [x, y * (np.nan if world.rank == 0 else 1)]
    optimizer.optimize(spoilt)
    refusal = message_of(optimizer.optimize, spoilt, 0)
    optimizer.optimize(spoilt, 0 if world.rank == 0 else None)
    return {"params": problem.values(), "counts": [optimizer.steps, optimizer.skipped_steps], "refusal": refusal}


def rounded_and_accumulated(world, **options):
    """32 updates of two calls each, and one that is skipped; then all over from the middle of the third."""
    strategy = ao.Sync(wire_dtype="bfloat16", accumulate=2, **options)
    w, optimizer = linear(size=5, strategy=strategy, update_method="momentum", update_method_args={"momentum": 0})

    def call(number):  # The weighted mean of the two is AWKWARD.
        optimizer.optimize([[AWKWARD + (3, -1)[number % 2]]], weight=(1, 3)[number % 2])
        return w.get_value()[-1]

    path = [call(number) for number in range(5)]
    saved = safetensors.numpy.save(optimizer.state_dict())
    path += [call(number) for number in range(5, 64)]
    before = optimizer.state_dict()
    optimizer.optimize([[np.inf if world.rank == 0 else 1]])
    optimizer.optimize([[1]])
    changed = [key for key, value in optimizer.state_dict().items() if not np.array_equal(value, before[key])]
    optimizer.load_state_dict(safetensors.numpy.load(saved))
    resumed = [call(number) for number in range(5, 64)]
    return {"path": path, "resumed": resumed, "changed": changed, "saved": saved.hex()}


def pure_steps(world, **options):
    """Uneven rows through a learner: by step, by its stages, and by those inside JAX's own jit and scan."""
    problem = Regression(seed=world.rank)
    with problem.optimizer(strategy=ao.Sync(**options), lr_mult=SCHEDULE, **ADAM) as optimizer:
        pure = optimizer.learner()
        shares = [[np.split(array, CUTS[world.size])[world.rank] for array in batch] for batch in batches(3)]

        def in_stages(state, arrays):
            state, grad, _ = pure.gradient(state, arrays)
            state, chunk, norm = pure.update(*pure.all_reduce(state, grad))
            return pure.copy_params(state, chunk), norm

        stepped = staged = start = pure.init()
        for arrays in shares:
            stepped, staged = pure.step(stepped, arrays)[0], in_stages(staged, arrays)[0]
        stacked = [np.stack(column) for column in zip(*shares, strict=True)]
        scanned, _ = jax.jit(lambda state: jax.lax.scan(in_stages, state, stacked))(start)
        pure.commit(staged)
    return {"step": stepped.params, "stages": problem.values(), "scan": scanned.params, "steps": optimizer.steps}


def case_battery(world):
    found = {}
    for transport, sharded in itertools.product(os.environ["TEST_TRANSPORTS"].split(), (False, True)):
        with two_nodes(world) if transport == "hierarchical" else contextlib.nullcontext():
            cases = adam_epochs, sgd_steps, rounded_and_accumulated, pure_steps
            results = {case.__name__: case(world, transport=transport, sharded=sharded) for case in cases}
        found[f"{transport} {'sharded' if sharded else 'replicated'}"] = results
    return found
