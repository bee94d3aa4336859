"""Ranks under XLA's collectives, and the devices of one process, step as one device does on the joined batch."""

import jax
import numpy as np
import pytest

import accel_opt as ao
from accel_opt.experiment.loading import load_config
from tests import ranks
from tests.optim.uneven_cases import steps

pytestmark = [pytest.mark.graphless, pytest.mark.newest]


@pytest.fixture(scope="module")
def alone():
    return steps(ao.Single())


@pytest.fixture(scope="module", params=[2, 4])
def job(request):
    if jax.default_backend() != "cpu" and jax.device_count() < request.param:
        pytest.skip("needs a GPU for each rank")
    return ranks.results(request.param, "tests.optim.uneven_cases", ACCEL_OPT_MESH=1)


@pytest.fixture(scope="module")
def devices():
    found = ranks.results(None, "tests.optim.device_cases", JAX_NUM_CPU_DEVICES=4, JAX_PLATFORMS="cpu")
    return {name: result for name, (result,) in found.items()}


def assert_like(alone, members):
    for member in members:
        assert member["params"] == members[0]["params"]
    np.testing.assert_allclose(members[0]["params"], alone["params"], atol=1e-5)
    for expected, *parts in zip(alone["priorities"], *(member["priorities"] for member in members), strict=True):
        assert sum(map(len, parts)) == len(expected)
        np.testing.assert_allclose(np.concatenate(parts), expected, atol=1e-4)


def test_ranks_step_as_one_process_and_never_through_the_host(job, alone):
    members, warnings = zip(*job["steps"], strict=True)
    assert_like(alone, members)
    assert not any(warnings)


def test_programs_that_differ_sum_through_the_host_and_say_so(job):
    for params, _ in job["other_constants"]:
        assert params == [-(len(job["other_constants"]) + 1) / 2] * 2
    assert "programs differ" in job["other_constants"][0][1][0]


def test_four_devices_step_as_one(devices, alone):
    assert_like(alone, [devices["steps"]])
    np.testing.assert_allclose(*devices["whole_batch"], rtol=1e-4)


def test_each_device_computes_a_quarter_of_the_batch(devices):
    assert devices["division"] == [7]


def test_four_devices_share_the_environments_and_learn_as_one(devices):
    rounds = devices["rounds"]
    assert rounds["1"][1] > rounds["1"][0] > 0 and rounds["rows"] == [2]
    np.testing.assert_allclose(rounds["4"], rounds["1"], rtol=1e-4, atol=1e-5)


def test_too_many_devices_are_refused(devices):
    assert "devices is 5, but this process has 4" in devices["too_many"]
    with pytest.raises(ValueError, match="devices"):
        ao.Single(devices=0)


@pytest.mark.parametrize(("overrides", "size"), [([], 2), (["strategy=async"], 1), (["sync.accumulate=2"], 1)])
def test_a_config_has_either_ranks_or_devices(overrides, size):
    assert load_config("ppo_cartpole", ["devices=2"]).fault_on(1) is None
    assert "devices is 2" in load_config("ppo_cartpole", ["devices=2", *overrides]).fault_on(size)
