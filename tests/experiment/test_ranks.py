"""What two ranks must decide, or count, together."""

import json
from pathlib import Path

import numpy as np
import pytest

from accel_opt.experiment.rank_times import ACTIVITIES, read_rank_times
from accel_opt.experiment.run_folder import RunFolder
from accel_opt.experiment.scoring import score_checkpoint
from accel_opt.rl.seeds import Stream, derive_seed
from tests import ranks

pytestmark = pytest.mark.graphless


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return ranks.results(2, "tests.experiment.group_cases", OUT=tmp_path_factory.mktemp("runs"))


def test_running_statistics_count_each_row_once(job):
    assert job["normalizer"] == [[7.5, 18.75, 400]] * 2


def test_episodes_are_pooled_and_none_is_null(job):
    assert job["episodes"] == [[15, None]] * 2


def test_fewer_environments_than_ranks_is_refused_with_the_mend(job):
    assert all("Set env.count=2 or more" in message for message in job["too_few_environments"])


def test_ranks_with_unequal_shares_warm_up_and_finish_together(job):
    first, second = job["uneven_dqn"]
    assert (first["envs"], second["envs"]) == (1, 2)
    assert first["transport"].startswith("mpi") and "sharded 2 ways" in first["transport"]
    assert first["updates"] == second["updates"] == 17  # At steps 1020, 1050, ... 1500.
    assert first["params_sha256"] == second["params_sha256"]
    assert not first["on_device"] and all(seconds > 0 for name, seconds in first["time"].items() if name != "compiled")
    assert first["eval_returns"] == second["eval_returns"] and len(first["eval_returns"]) == 20


def test_a_signal_to_one_rank_stops_all_at_the_same_step(job):
    assert [(rank["status"], rank["steps"]) for rank in job["one_rank_is_told_to_stop"]] == [("interrupted", 288)] * 2


def test_sigusr1_to_one_rank_has_all_save_the_same_step(job):
    for rank in job["one_rank_gets_notice"]:
        assert (rank["status"], rank["steps"], rank["saved"]) == ("interrupted", 288, [288, True])


def test_an_environments_seed_follows_its_global_index(job):
    seeds = [seed for rank in job["one_rank_gets_notice"] for seed in rank["seeds"]]
    assert seeds == [derive_seed(0, Stream.TRAINING_ENV, env) for env in range(3)]


def test_a_rank_whose_environment_sleeps_is_named_once_while_the_run_goes(job):
    first, second = job["slow_environment"]
    [(steps, warning)], folder = first["warnings"], Path(first["folder"])
    assert steps < first["steps"] and not second["warnings"]
    assert warning.startswith("Rank 1 keeps the others waiting") and "in its environments" in warning
    slow = RunFolder(folder).summary()["slow_rank"]
    assert slow == second["slow_rank"] and (slow["rank"], slow["activity"]) == (1, "environment")
    spent = dict(zip(ACTIVITIES, read_rank_times(folder).seconds.T, strict=True))
    assert spent["environment"][1] >= 1.2 > spent["environment"][0] and spent["waiting"][0] > 0.6
    assert {name: each.mean() for name, each in spent.items()} == pytest.approx(first["time"], abs=0.01)


def test_a_standalone_worker_under_mpirun_is_refused(job):
    assert all("Start workers with --connect outside mpirun" in message for message in job["connect"])


def test_a_ranks_environment_worker_has_neither_mpi_nor_a_gpu(job):
    assert job["environment_worker"][1] == [0, 0, 0]


@pytest.mark.parametrize(("run", "updates_per_round"), [(0, 4), (1, 2)], ids=["dqn", "ppo"])
def test_async_workers_share_the_step_budget_and_end_alike(job, run, updates_per_round):
    first, second = (rank[run] for rank in job["asynchronous"])
    assert first["status"] == "done" and 2000 <= first["steps"] == second["steps"] < 2000 + 2 * 256
    assert first["pushes"] + second["pushes"] == first["steps"] // 256 * updates_per_round
    assert first["params_sha256"] == second["params_sha256"]
    row = json.loads(Path(first["folder"], "metrics.jsonl").read_text().splitlines()[-1])
    assert row["staleness_max"] >= row["staleness_mean"] >= 0


def test_async_workers_have_one_log_and_one_normalizer(job):
    first, second = job["pooling"]
    folder, seen = RunFolder(Path(first["folder"])), first["seen"] + second["seen"]
    team = folder.checkpoints.latest().read("team")
    assert sum(row["episodes"] for row in folder.rows()) == first["steps"] == len(seen)
    assert team["observations/count"] == team["rewards/count"] == len(seen)
    moments = [team["observations/mean"].item(), team["observations/variance"].item()]
    assert moments == pytest.approx([np.mean(seen), np.var(seen)], abs=1e-6)
    assert score_checkpoint(folder.path, None, None, None)["eval_returns"] == pytest.approx(first["eval_returns"])


def test_async_workers_times_are_logged_as_they_go(job):
    first = job["pooling"][0]
    *earlier, _ = map(json.loads, Path(first["folder"], "time.jsonl").read_text().splitlines())
    assert any(line["gradient"][1] for line in earlier) and first["slow_rank"] is None
    means = read_rank_times(Path(first["folder"])).seconds.mean(axis=0)
    assert means == pytest.approx([first["time"][name] for name in ACTIVITIES], abs=0.01)


def test_a_signal_to_one_async_worker_stops_all(job):
    first, second = job["one_worker_is_told_to_stop"]
    assert first["status"] == second["status"] == "interrupted" and first["steps"] == second["steps"]
