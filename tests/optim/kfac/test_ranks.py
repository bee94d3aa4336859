"""K-FAC on two real ranks."""

import numpy as np
import pytest

from tests import ranks
from tests.optim.kfac import reference

pytestmark = pytest.mark.graphless


@pytest.fixture(scope="module")
def job():
    return ranks.results(2, "tests.optim.kfac.rank_cases")


def test_two_ranks_take_the_steps_of_one(job):
    expected, _ = reference.train(reference.batches(7))
    np.testing.assert_allclose(job["training"][0]["values"], expected[-1], atol=2e-6)


def test_replicas_are_bit_identical_with_all_their_state(job):
    first, second = job["training"]
    assert first == second


def test_one_ranks_bad_numbers_poison_no_rank(job):
    assert [(rank["finite"], rank["counts"]) for rank in job["training"]] == [(True, [8, 1, 1])] * 2


def test_ranks_with_other_options_are_refused(job):
    assert all("differ in the update rule" in message and "damping=2" in message for message in job["other_options"])
