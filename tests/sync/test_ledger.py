"""What workers pool beside the central rows."""

import numpy as np
import pytest

from accel_opt.sync.stores import Ledger, Schema
from accel_opt.sync.stores.ledger import added_sample
from accel_opt.sync.stores.memory import MemoryStore

pytestmark = pytest.mark.graphless
LEDGER = Ledger(recent=1, totals=1, peaks=1, moments=(1,))


def test_entries_join_by_section_and_only_the_recent_one_is_taken():
    """100 zeros and 300 tens."""
    store = MemoryStore(Schema(length=2, dtype="float32", ledger=LEDGER), None)
    store.report(4, np.array([1.0, 1, 9, 100, 0, 0]), False)
    reply = store.report(5, np.array([2.0, 2, 3, 300, 10, 0]), True)
    assert (reply.rows.tolist(), reply.counts.tally) == ([3, 3, 9, 400, 7.5, 18.75], 9)
    assert store.report(0, np.zeros(6), False).rows.tolist() == [0, 3, 9, 400, 7.5, 18.75]
    assert not store.read().rows.any()


def test_the_added_sample_is_recovered_far_from_zero(rng):
    def moments(x):
        return np.array([[len(x)], [x.mean()], [x.var()]])

    values = 1e6 + rng.normal(size=100_040)
    found = added_sample(moments(values[:-40]), moments(values))
    np.testing.assert_allclose(found, moments(values[-40:]), rtol=0, atol=1e-5)
