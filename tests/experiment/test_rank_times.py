"""Which rank is named as slow, and what time.jsonl keeps. Real ranks are in test_ranks.py."""

import resource

import numpy as np
import pytest

from accel_opt.experiment.rank_times import ACTIVITIES, SlowRank, TimeLog, find_slow_rank, read_rank_times

pytestmark = pytest.mark.graphless


def seconds(**by_rank):
    zeros = np.zeros(len(next(iter(by_rank.values()))))
    return np.array([by_rank.get(activity, zeros) for activity in ACTIVITIES], float).T


EVEN = seconds(environment=[5, 5], gradient=[5, 5])
LATE = seconds(environment=[1, 8], gradient=[2, 2], waiting=[7, 0])


def fill(folder, stretches, start=0):
    log = TimeLog(folder, start, len(stretches[0]))
    for steps, total in enumerate(np.cumsum(stretches, axis=0), start + 1):
        log.add(steps, total)
    return log


@pytest.mark.parametrize(
    ("spent", "expected"),
    [
        (LATE, SlowRank(1, 0.7, "environment", 0.8, 0.1)),
        (seconds(compiled=[5, 10, 9, 5, 5], waiting=[5, 0, 1, 5, 5]), SlowRank(1, 0.5, "compiled", 1, 0.5)),
        (seconds(gradient=[6, 6], other=[4, 0], waiting=[0, 4]), SlowRank(0, 0.4, "other", 0.4, 0)),
        (seconds(environment=[5, 5], waiting=[5, 5]), None),
        (seconds(environment=[80, 100], waiting=[20, 0]), None),
        (seconds(environment=[10, 10, 1, 10], waiting=[0, 0, 9, 0]), None),
        (LATE / 10, None),
        (LATE[1:], None),
        (LATE * [[1], [0]], None),
    ],
    ids=["one", "two", "rank 0", "in turns", "a little", "one is fast", "briefly", "alone", "unheard of"],
)
def test_the_rank_that_waits_least_is_named_if_the_others_lose_much(spent, expected):
    assert find_slow_rank(spent) == expected


def test_a_rank_that_turns_slow_late_is_named_once_and_compiling_is_not_held_against_any(tmp_path, caplog):
    log = fill(tmp_path, [100 * LATE[::-1], *[EVEN] * 20, LATE, LATE])
    assert [record.getMessage().partition(" Check")[0] for record in caplog.records] == [
        "Rank 1 keeps the others waiting for 70% of their time. It spends 80% of its own in its environments, "
        "and they 10%."
    ]
    assert log.times.slow_rank is None and read_rank_times(tmp_path).slow_rank is None


def test_a_resumed_run_keeps_its_times_up_to_the_checkpoint_and_no_torn_line(tmp_path):
    fill(tmp_path, [EVEN, LATE, 100 * EVEN])
    with (tmp_path / "time.jsonl").open("a") as file:
        file.write('[]\n{"steps": 1, "first": false}\n{"steps": 2, "fir')
    log = fill(tmp_path, [EVEN], start=2)
    for times in (log.times, read_rank_times(tmp_path)):
        assert times.seconds.tolist() == (2 * EVEN + LATE).tolist() and times.slow_rank.rank == 1
    assert len((tmp_path / "time.jsonl").read_text().splitlines()) == 3

    fill(tmp_path, [seconds(other=[1, 2, 3])], start=3)
    assert read_rank_times(tmp_path).seconds.sum(axis=1).tolist() == [1, 2, 3]


def test_a_full_disk_costs_only_the_line_that_did_not_fit(tmp_path):
    log, limits = fill(tmp_path, [EVEN]), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / "time.jsonl").stat().st_size + 20, limits[1]))
    try:
        log.add(2, 3 * EVEN)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    log.add(3, 7 * EVEN)
    assert read_rank_times(tmp_path).seconds.tolist() == (5 * EVEN).tolist()
