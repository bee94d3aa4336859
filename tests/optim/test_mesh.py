"""Sync by XLA's collectives: on two ranks, and on one, where a single GPU is enough to run it."""

import numpy as np
import pytest

import accel_opt as ao
from tests import ranks
from tests.optim import mesh_cases
from tests.optim.problems import Regression, batches

pytestmark = [pytest.mark.graphless, pytest.mark.newest]


@pytest.fixture(scope="module")
def job():
    return ranks.results(2, "tests.optim.mesh_cases")


def assert_stays_on_the_device(found):
    assert found["device"]["steps"] == 8 and found["device"]["calls"] == 1
    assert found["device"]["large"] == 0
    assert found["host"]["large"] > 0  # So the log does show such a transfer.


@pytest.mark.device
def test_a_lone_ppo_update_is_one_call_and_moves_no_vector():
    assert_stays_on_the_device(mesh_cases.case_transfers(ao.world()))


def test_a_ppo_update_is_one_call_and_moves_no_vector(job):
    for rank in job["transfers"]:
        assert_stays_on_the_device(rank)


def test_the_compiled_run_of_steps_does_what_single_steps_through_the_host_do(job):
    for rank, found in enumerate(job["like_the_host"]):
        np.testing.assert_allclose(found["xla"], found["host"], rtol=1e-5)
        # The count misses the update that was skipped and, on rank 0, the call that had the NaN.
        assert found["xla"][3:6] == [8 + rank, 4, 1]


def test_sharded_state_passes_between_numbers_of_ranks(job):
    optimizer = Regression().optimizer(update_method="adam", grad_norm_clip=1)
    for batch in batches(6):
        optimizer.optimize(batch)
    expected = optimizer.state_dict()
    assert job["relay"][0] == job["relay"][1] and job["relay"][0].keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_allclose(job["relay"][0][key], value, atol=1e-6, err_msg=key)


def test_a_drift_of_one_bit_is_found_at_the_next_check(job):
    for rank in job["drift"]:
        for messages in rank.values():
            assert messages[:4] == ["nothing raised"] * 4
            assert messages[4].startswith(
                "RankError: The replicas have drifted apart by step 4: rank 1 differs in 1:b."
            )


def test_refusals_are_on_every_rank(job):
    assert all("differ in the options of sync" in message for message in job["disagreement"])
    assert all("A channel's ops cannot run within a step" in message for message in job["channel"])


def test_the_mesh_listens_on_loopback_and_leaves_sigterm_alone(job):
    assert job["process"][0]["listens"]
    for rank in job["process"]:
        assert not rank["catches SIGTERM"]
        assert all(address.partition(":")[0].endswith("0100007F") for address in rank["listens"])


def test_a_sharded_update_takes_an_edit_on_all_ranks_and_refuses_one_on_some(job):
    for message, steps, w in (report for rank in job["sharded_edits"] for report in rank):
        assert "different parameters" in message and (steps, w) == (2, [6] * 4)


def test_two_learners_in_one_function_keep_their_own_sums(job):
    for first, second, message in job["two_learners"]:
        assert (first, second) == (-2, -10) and "different parameters" in message
