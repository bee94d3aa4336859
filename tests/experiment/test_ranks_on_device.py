"""Two ranks with unequal shares that sum inside their compiled rounds."""

import numpy as np
import pytest

from accel_opt.experiment.run_folder import RunFolder
from tests import ranks
from tests.experiment import device_cases
from tests.experiment.test_on_device import tickets

pytestmark = pytest.mark.graphless


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def job(out):
    return ranks.results(2, "tests.experiment.device_cases", OUT=out, ACCEL_OPT_MESH=1, JAX_PLATFORMS="cpu")


@pytest.mark.parametrize("name", device_cases.SYNCS)
def test_they_play_and_learn_as_one_rank_does(job, name):
    sync, (first, second) = device_cases.SYNCS[name], (rank[name] for rank in job["a2c"])
    alone = device_cases.a2c({"accumulate": sync.get("accumulate", 1)})
    assert first["transport"].startswith(sync["transport"]) and ("sharded" in first["transport"]) >= ("sharded" in sync)
    assert first["params"] == second["params"] == pytest.approx(alone["params"], abs=1e-5)
    assert first["updates"] == second["updates"] == alone["updates"] == 8 // sync.get("accumulate", 1)
    np.testing.assert_allclose(first["places"] + second["places"], alone["places"], atol=1e-6)
    np.testing.assert_allclose(np.add(first["returns"], second["returns"]), alone["returns"], atol=1e-5)


def test_with_equal_shares_all_ranks_have_one_program(job):
    for params, warnings in job["one_program"]:
        assert params == pytest.approx(device_cases.a2c({}, 4)["params"], abs=1e-5) and not warnings


def test_dqn_warms_up_and_ends_alike_on_a_sharded_mesh(job):
    first, second = job["dqn"]
    assert (first["status"], first["on_device"]) == ("done", True)
    assert first["updates"] == second["updates"] == 11  # At steps 30, 36, ... 90.
    assert first["params_sha256"] == second["params_sha256"]


def test_importance_weights_are_relative_to_the_largest_of_all_ranks(job):
    np.testing.assert_allclose(np.hstack(job["importance"]), [[1, 0.5, 0.25], [1 / 3, 1, 0.5]], rtol=1e-6)


def test_sigterm_to_one_rank_within_a_chunk_has_both_save_the_same_step(job, out):
    steps = RunFolder(out / "endless").checkpoints.latest().steps
    assert [(rank["status"], rank["steps"]) for rank in job["sigterm"]] == [("interrupted", steps)] * 2


def test_a_nan_on_one_rank_ends_the_job_and_names_the_environments_global_index(tmp_path):
    status, output = ranks.run(2, "-m", "tests.experiment.device_cases", tmp_path, tickets(3)[2], timeout=90)
    named = "Environment 2 of tests.device_envs:Lottery gave the reward nan at step 99"
    assert status != 0 and named in output, output
    folder = RunFolder(tmp_path)
    assert folder.summary()["status"] == "failed" and named in folder.summary()["error"]
    assert folder.checkpoints.latest().steps == 90


def test_a_rank_that_is_killed_within_a_chunk_ends_the_job(tmp_path):
    status, output = ranks.run(2, "-m", "tests.experiment.device_cases", tmp_path, "kill", timeout=90)
    assert status != 0 and "Traceback" not in output and not RunFolder(tmp_path).is_running(), output
