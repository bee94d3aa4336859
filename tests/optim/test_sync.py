"""The sync strategy on real ranks."""

import functools

import numpy as np
import pytest

from tests import ranks
from tests.optim import sync_cases
from tests.optim.problems import Regression


@functools.cache
def alone():
    trained = {name: sync_cases.train(settings) for name, settings in sync_cases.SETTINGS.items()}
    return trained | {"ppo": sync_cases.train_ppo()}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(2, marks=pytest.mark.aesara),
        *(pytest.param(size, marks=pytest.mark.graphless) for size in (3, 4)),
    ],
)
def job(request):
    return ranks.results(request.param, "tests.optim.sync_cases")


def test_any_number_of_ranks_takes_the_step_of_one(job):
    for name, expected in alone().items():
        np.testing.assert_allclose(job["equivalence"][0][name], expected, atol=1e-6, err_msg=name)


def test_replicas_are_bit_identical(job):
    first, *others = job["equivalence"]
    assert others == [first] * len(others)


def test_cases_worked_on_paper(job):
    for rank in job["worked"]:
        applied = {name: step["applied"] for name, step in rank.items() if name != "all empty"}
        assert applied == {"by rows": 1, "clipped": 0.5, "by weight": 0.5, "masked": 0.25, "not finite": 0}
        assert (rank["by rows"]["norm"], rank["by rows"]["loss"]) == (1, 0)
        assert (rank["masked"]["skipped"], rank["not finite"]["skipped"]) == (0, 1)
        assert "Every rank's batch is empty" in rank["all empty"]


def test_all_start_from_rank_0_with_its_target_net(job):
    assert job["start"] == [[1, 1]] * len(job["start"])


def test_a_target_net_that_is_yet_to_be_copied_is_rank_0s_too(job):
    for values, message in job["second_network"]:
        assert values == Regression(seed=10).values().tolist() and "shared variables own," in message


def test_disagreements_are_errors_on_every_rank(job):
    for rank in job["disagreements"]:
        assert "shapes: rank 0 has float32 [(3, 2)], rank 1 has float32 [(2, 3)]" in rank["shapes"]
        assert "number of minibatches: rank 0 has 2, rank 1 has 0" in rank["minibatches"]
        assert "differ in the update rule and clipping" in rank["clipping"]


def test_only_a_ranks_data_is_its_own(job):
    [w] = set(job["own_things"])
    assert w == pytest.approx(0.005 - np.mean(range(len(job["own_things"]))), abs=0.005)


def test_what_is_unclear_is_refused_on_every_rank(job):
    for rank in job["unclear"]:
        assert "different values in the shared variables dataset" in rank["data"] and rank["kept"]
        assert "Pass weight=" in rank["widths"]
        assert rank["step"] == pytest.approx(12 / (len(job["unclear"]) + 2))


def test_uneven_rows_and_a_last_huge_gradient_count(job):
    for rank in job["nothing_is_lost"]:
        assert rank == {"rows": True, "steps": 6, "huge": pytest.approx([-0.5] * 4)}


def test_one_ranks_bad_index_stops_all_and_spares_the_accumulation(job):
    for rank, (message, w) in enumerate(job["index"]):
        assert ("out of range" if rank == 1 else "Another rank") in message
        assert w == [-0.5, -0.5]


def test_a_parameter_cannot_have_two_central_copies(job):
    assert all("w1 belongs to another async optimizer" in message for message in job["two_centres"])


def test_running_statistics_are_those_of_the_whole_batch_and_rows_stay_each_ranks(job):
    first, *_, last = job["running"]
    assert (first["latest"], last["latest"]) == ([[0, 0], [0, 0]], [[2.5, 3.5], [4.5, 5.5]])
    for rank in job["running"]:
        assert rank["mean"] == [42 / 16, 48 / 16]
        assert rank["state"] == first["state"] and rank["ends"] == [first["ends"][0]] * 2
