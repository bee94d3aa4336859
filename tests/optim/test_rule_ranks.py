"""Groups, optax, running statistics and updates on two ranks equal one process on the whole batch."""

import numpy as np
import pytest

import accel_opt as ao
from tests import ranks
from tests.optim import rule_cases

pytestmark = pytest.mark.graphless


@pytest.fixture(scope="module")
def job():
    return ranks.results(2, "tests.optim.rule_cases", ACCEL_OPT_MESH=1)


@pytest.mark.parametrize(
    "case", ["sharded_groups", "optax_with_the_loss_and_a_key_of_each_rank_s_own", "batch_norm_and_a_target"]
)
def test_two_ranks_equal_one(job, case, monkeypatch):
    monkeypatch.setattr(rule_cases, "TRANSPORTS", ["host"])
    (alone,), (first, second) = getattr(rule_cases, f"case_{case}")(ao.world()), job[case]
    assert first == second and len(alone)
    np.testing.assert_allclose(first, [alone, alone], rtol=1e-5, atol=1e-6)


def test_ranks_with_different_transformations_are_refused(job):
    assert all("the update rule" in message for message in job["disagreement"])
