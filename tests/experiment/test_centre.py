"""Figures whose names an async run learns only as it goes."""

import types

import numpy as np
import pytest

from accel_opt.experiment.centre import Centre, Peaks, Totals, ledger_of
from accel_opt.sync.stores import Counts, Reply

pytestmark = pytest.mark.graphless
AGENT = types.SimpleNamespace(figure_names=["loss"], logged=(), moment_shapes={}, spaces=None)


class Store:
    """``meanwhile`` runs once, just after the next report."""

    def __init__(self):
        self.ledger, self.meanwhile = ledger_of(AGENT), []
        self.vector = np.zeros(self.ledger.length)

    def report(self, amount, entry, take):
        self.vector = self.ledger.merged(self.vector, entry)
        reply = Reply(self.vector.copy(), Counts())
        if take:
            self.ledger.sections(self.vector).recent[:] = 0
        while self.meanwhile:
            self.meanwhile.pop()()
        return reply

    def worker(self):
        return Centre(AGENT, self.report, dict)


def tell(centre, figures):
    centre.report(0, figures, Totals(), Peaks(), {})


def test_workers_that_meet_names_at_one_moment_pool_them_and_a_checkpoint_keeps_them():
    store = Store()
    first, second = store.worker(), store.worker()
    store.meanwhile.append(lambda: tell(second, {"episode/größe": (7, 1), "episode/won": (1, 3)}))
    tell(first, {"episode/won": (1, 1), "loss": (2, 1)})
    saved = types.SimpleNamespace(read=lambda _: first.state(), steps=0)
    (resumed := Store().worker()).begin(saved, {})
    for centre in (resumed, first):
        assert centre.take_row(0).items() >= {"episode/won": 0.5, "episode/größe": 7, "loss": 2}.items()
        assert "episode/won" not in centre.take_row(0)


def test_names_that_find_no_room_are_left_out_with_one_warning_each(caplog):
    centre, names = Store().worker(), ["x" * 67, "y" * 66, *(f"episode/{n}" for n in range(32))]
    for _ in range(2):
        tell(centre, dict.fromkeys(names, (1, 1)))
    assert [name for name in centre.take_row(0) if name in names] == names[1:-1]
    assert [record.args[0] for record in caplog.records] == [names[0], names[-1]]
