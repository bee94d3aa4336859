"""One battery for every transport of the sync strategy, sharded and not, against jax.grad and optax."""

import functools
import json
import math
import os

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy

import accel_opt as ao
from accel_opt.graph.residency import wide_types
from tests import ranks
from tests.optim.battery_cases import AWKWARD, CUTS, SCHEDULE
from tests.optim.problems import Regression, batches, flat, linear

# The transports for each number of ranks. All on all takes minutes, so scripts/test-transports asks for that.
JOBS = json.loads(os.environ.get("TEST_BATTERY", '{"2": "shared_memory mpi", "3": "xla hierarchical"}'))


@pytest.fixture(autouse=True)
def reference_on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(
    scope="module",
    params=[pytest.param(size, marks=pytest.mark.aesara if size == "2" else pytest.mark.graphless) for size in JOBS],
)
def job(request):
    """{configuration: {case: [each rank's result]}}, and the number of ranks."""
    size, transports = int(request.param), JOBS[request.param]
    variables = {"ACCEL_OPT_MESH": int("xla" in transports), "TEST_TRANSPORTS": transports}
    everyone = ranks.results(size, "tests.optim.battery_cases", timeout=800, **variables)["battery"]
    by_case = {name: {case: [r[name][case] for r in everyone] for case in cases} for name, cases in everyone[0].items()}
    return by_case, size


def each(job, case):
    """Each configuration's name, and what rank 0 found. All ranks must have found the very same."""
    for name, cases in job[0].items():
        first, *others = ({key: value for key, value in found.items() if key != "held"} for found in cases[case])
        assert all(other == first for other in others), name
        yield name, first


@functools.cache
def optax_epochs(size):
    """In float64, as optax's bias correction loses three digits of a float32."""
    with wide_types():
        return _optax_epochs(size)


def _optax_epochs(size):
    problem, (x, y) = Regression(), batches(1, rows=36)[0]
    rule = optax.chain(
        optax.add_decayed_weights(0.01), optax.clip_by_global_norm(0.5), optax.adam(lambda t: 0.05 * SCHEDULE(int(t)))
    )
    params, weights = [value.astype("float64") for value in problem.initial], [1] * (size - 1) + [2]
    state, grad_norms, step_norms = rule.init(params), [], []
    for start in [0, 12, 24] * 2:
        rows = [slice(start + rank, start + 12, size) for rank in range(size)]
        grads = [gradient(params, x[share], y[share]) for share in rows]
        mean = [np.average(parts, axis=0, weights=weights) for parts in zip(*grads, strict=True)]
        steps, state = rule.update(mean, state, params)
        grad_norms.append([np.linalg.norm(g + 0.01 * p) for g, p in zip(mean, params, strict=True)])
        step_norms.append(list(map(np.linalg.norm, steps)))
        params = optax.apply_updates(params, steps)
    return {
        "params": flat(params),
        "norms": np.linalg.norm(grad_norms, axis=1),
        "grad_norms": np.transpose(grad_norms),
        "step_norms": np.transpose(step_norms),
        "moments": flat(state[2][0].mu),
    }


gradient = jax.jit(jax.grad(Regression.jax_loss))


def test_clipped_adam_equals_optax(job):
    expected = optax_epochs(job[1])
    assert expected["norms"].min() > 0.5  # Every step is clipped.
    for name, found in each(job, "adam_epochs"):
        assert found["transport"].startswith(name.split()[0]) and name.split()[1] in found["transport"]
        for key, value in expected.items():
            np.testing.assert_allclose(found[key], value, atol=2e-6, rtol=1e-5, err_msg=f"{name}: {key}")


def test_a_sharded_rank_holds_its_share_of_the_moments(job):
    for name, cases in job[0].items():
        held = max(found["held"] for found in cases["adam_epochs"])
        assert held == (math.ceil(26 / job[1]) if "sharded" in name else 26), name


def test_uneven_ranks_take_the_step_of_the_whole_batch(job):
    params, data = Regression().initial, batches(4)
    data[3] = [array[CUTS[job[1]][0] :] for array in data[3]]
    for x, y in data:
        params = [p - 0.05 * g for p, g in zip(params, gradient(params, x, y), strict=True)]
    for name, found in each(job, "sgd_steps"):
        np.testing.assert_allclose(found["params"], flat(params), atol=1e-6, err_msg=name)
        assert found["counts"] == [4, 1] and "Every rank's batch is empty" in found["refusal"], name


def test_a_rounding_wire_loses_nothing_in_the_long_run(job):
    """Without feedback each update would be off by 2^-10 or more, and so the last by 2^-5."""
    for name, found in each(job, "rounded_and_accumulated"):
        errors = np.abs(np.array(found["path"]) + AWKWARD * (np.arange(1, 65) // 2))
        if "shared_memory" in name:
            assert errors.max() < 1e-6, name
        else:
            assert 2**-11 < errors.max() < 2**-7, name


def test_a_skipped_update_changes_only_the_counts(job):
    for name, found in each(job, "rounded_and_accumulated"):
        assert found["changed"] == ["skipped", "skipped_in_a_row"], name


def test_a_restored_run_continues_bit_for_bit(job):
    for name, found in each(job, "rounded_and_accumulated"):
        assert found["resumed"] == found["path"][5:], name


def test_a_checkpoint_loads_on_another_number_of_ranks(job):
    """Here, one: the half-done accumulation of all the ranks is completed by a call of their whole weight."""
    options = {"update_method": "momentum", "update_method_args": {"momentum": 0}}
    w, optimizer = linear(size=5, strategy=ao.Sync(accumulate=2), **options)
    for name, found in each(job, "rounded_and_accumulated"):
        optimizer.load_state_dict(safetensors.numpy.load(bytes.fromhex(found["saved"])))
        optimizer.optimize([[AWKWARD - 1]], weight=3 * job[1])
        np.testing.assert_allclose(w.get_value(), found["path"][4] - AWKWARD, atol=1e-6, err_msg=name)


def test_the_four_stages_equal_the_step_and_one_process_on_the_whole_batch(job):
    problem = Regression()
    rule = optax.adam(optax.linear_schedule(0.05, 0, 12))
    chain, params = optax.chain(optax.add_decayed_weights(0.01), optax.clip_by_global_norm(0.5), rule), problem.initial
    state = chain.init(params)
    for batch in batches(3):
        updates, state = chain.update(jax.grad(problem.jax_loss)(params, *batch), state, params)
        params = optax.apply_updates(params, updates)
    for name, found in each(job, "pure_steps"):
        assert found["steps"] == 3
        for way in ("step", "stages", "scan"):
            np.testing.assert_allclose(found[way], flat(params), atol=2e-6, err_msg=f"{name}, {way}")
