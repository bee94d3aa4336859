"""The collectives in native code, on real ranks."""

import pytest

from accel_opt.sync.collectives import FAILED
from tests import ranks

pytestmark = pytest.mark.graphless


@pytest.fixture(scope="module", params=[pytest.param(2, marks=pytest.mark.newest), 3])
def job(request):
    return ranks.results(request.param, "tests.sync.native_cases", JAX_PLATFORMS="cpu")


def test_every_rank_gets_the_bits_of_numpys_sum_in_rank_order(job):
    for rank in job["sums"]:
        assert rank == job["sums"][0] and [wrong for wrong, _ in rank] == [0, 0, 0, 0]


def test_they_are_for_one_node(job):
    assert not any(job["two_nodes"])


def test_a_late_rank_is_booked_as_waiting(job):
    assert min(job["booking"][1:]) > job["booking"][0]


def test_ranks_in_different_sums_all_fail(job):
    for is_nan, fault, message in job["out_of_step"]:
        assert is_nan and fault == FAILED and "RankError" in message and "same calls in the same order" in message


def test_a_signal_ends_a_wait_and_the_vector_stays(job):
    whole, fault, watched, unwatched = job["interrupted"][0]
    assert whole == [0, 1, 2, 3, 4] and fault == FAILED and watched == "OSError: the alarm"
    assert "OSError: the alarm" in unwatched


def test_a_program_holds_no_callback_and_fails_once_its_window_is_gone(job):
    for has_callback, message in job["outlived"]:
        assert not has_callback and "no longer exists" in message
