"""The async strategy on two real ranks, in cases worked on paper."""

import numpy as np
import pytest

from tests import ranks

pytestmark = pytest.mark.graphless


@pytest.fixture(scope="module")
def job():
    return ranks.results(2, "tests.optim.async_cases", ACCEL_OPT_TIMEOUT=100)


@pytest.mark.parametrize("name", ["shared_memory", "server", "period"])
def test_adams_t_is_central_and_closing_leaves_all_the_same(job, name):
    first, second = (rank[name] for rank in job["adam"])
    assert first == second
    assert (first["t"], first["steps"], first["tally"]) == (100, 100, 150)
    np.testing.assert_allclose(first["w"], -1, rtol=1e-4)


def test_schedules_follow_the_global_count_and_a_stale_push_is_dropped(job):
    assert job["schedule_and_staleness"] == [
        {"w": 654321, "worker": 0, "last": 0, "mean": 0, "max": 0, "pushes": 3, "dropped": 1},
        {"w": 654321, "worker": 1, "last": 0, "mean": pytest.approx(2 / 3), "max": 2, "pushes": 3, "dropped": 0},
    ]


def test_elastic_averaging(job):
    # Rank 0 gets to 8 and meets the centre at 4. Rank 1 gets to 16 and meets it at 10.
    assert job["elastic"] == [[4, 10], [10, 10]]


def test_loading_a_state_waits_for_pushes_before_it_and_keeps_those_after(job):
    assert job["load_while_others_push"] == [[98, 9]] * 2


def test_under_sync_the_tally_sums_over_ranks(job):
    assert job["sync_tally"] == [[3, 6]] * 2


def test_an_exception_waits_for_nobody(job):
    assert job["exception"] == [True, True]


def test_closing_leaves_all_with_the_mean_of_their_running_statistics(job):
    assert job["running"] == [[2, 2]] * 2
