"""Sweeps whose trials share a program, through the command and its workers."""

import json
import os
import signal
from pathlib import Path

import pytest
from click.testing import CliRunner

import accel_opt as ao
from accel_opt.cli import main
from accel_opt.experiment.locks import try_lock
from accel_opt.experiment.sweep import slurm, slurm_job
from accel_opt.experiment.sweep.board import Board
from accel_opt.experiment.sweep.folder import SweepFolder
from accel_opt.experiment.sweep.local import LocalRunner
from accel_opt.experiment.sweep.packing import Machine
from accel_opt.experiment.sweep.plan import load_plan
from accel_opt.experiment.sweep.process import Worker
from tests import ranks
from tests.experiment.test_sweep_runs import wait_until

pytestmark = pytest.mark.graphless

SWEEP = """
base: a2c_cartpole
set: {{total_steps: {}, device: cpu, network.hidden: [], eval.episodes: 2, checkpoint.every_steps: 20_000}}
cores_per_rank: 4096  # All that there are, so there is one worker.
"""
FOLDER = SweepFolder(Path("out"))


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ranks.environment()["PYTHONPATH"])


def write(more, steps=400):
    Path("sweep.yaml").write_text(SWEEP.format(steps) + more)
    return load_plan("sweep.yaml")


def sweep(*options):
    return CliRunner().invoke(main, ["sweep", "sweep.yaml", "--out", "out", *options], catch_exceptions=False)


def attempts(trial):
    return [line for line in FOLDER.trial(trial.id).output_file.read_text().splitlines() if line.startswith("== ")]


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("grid: {agent.gamma: [0.9, 1], optimizer.grad_norm_clip: [1, 2], log.every_steps: [5, 6]}\nseeds: 2", [16]),
        ("grid: {agent.rollout_steps: [4, 5], optimizer.learning_rate: [1, 2]}", [2, 2]),
        ("grid: {optimizer.grad_norm_clip: [null, 1, 2], env.on_device: [auto, false]}", [2]),
        ("grid: {env.id: [CartPole-v1, FrozenLake-v1]}\nseeds: 3\nranks: [1, 2]", [3]),
        ("seeds: 3\nvectorize: false", []),
    ],
)
def test_groups_are_of_trials_that_differ_in_no_shape(text, sizes):
    groups = [trial.group for trial in write(text).trials if trial.group]
    assert [groups.count(group) for group in dict.fromkeys(groups)] == sizes


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("grid: {env.count: [4, 8]}", "env.count is 4 in one, and 8 in another"),
        ("grid: {optimizer.grad_norm_clip: [1, null]}", "optimizer.grad_norm_clip is set in one, and null"),
        ("grid: {env.id: [FrozenLake-v1]}", "env.id FrozenLake-v1 has no device version"),
        ("grid: {env.id: ['tests.envs:Recall-v0']}", "env.id tests.envs:Recall-v0 has no device version"),
        ("ranks: 2", "ranks is 2"),
        ("grid: {strategy: [async]}", "strategy is async"),
    ],
)
def test_true_refuses_what_cannot_be_one_group(text, reason):
    Path("sweep.yaml").write_text(SWEEP.format(400) + f"{text}\nseeds: 2\nvectorize: true")
    result = sweep()
    assert result.exit_code == 1 and reason in result.output and not Path("out").exists()


def test_a_killed_sweep_ends_as_lone_runs_do_and_a_wider_one_runs_only_what_is_new():
    first, second = write("seeds: 2", 200_000).trials
    with ranks.started(None, "-m", "accel_opt", "sweep", "sweep.yaml", "--out", "out") as process:
        wait_until(FOLDER.trial(second.id).checkpoints.paths, given_up=lambda: process.poll() is not None)
        [worker] = map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split())
        for pid in (worker, process.pid):
            os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not FOLDER.trial(second.id).is_running())
    assert [FOLDER.trial(trial.id).status().state for trial in (first, second)] == ["done", "interrupted"]

    rates = f"optimizer.learning_rate: [1e38, {first.config.optimizer.learning_rate}]"
    trials = write(f"seeds: 2\ngrid: {{{rates}}}", 200_000).trials
    result = sweep()
    assert result.exit_code == 1 and "4 trials: 2 done, 2 failed" in result.output
    assert "4 of them share 1 compiled program" in result.output
    assert [len(attempts(trial)) for trial in trials] == [1, 1, 1, 2] and "sweep.worker" in attempts(second)[1]
    assert "NonFiniteError" in FOLDER.trial(trials[0].id).output_file.read_text()

    folder = FOLDER.trial(second.id)
    lone = ao.train(folder.config_file, out="lone")
    assert all(folder.summary()[key] == lone[key] for key in ("params_sha256", "eval_returns"))
    assert ao.load_policy(folder.path)([[0, 0, 1, 1]]) == ao.load_policy("lone")([[0, 0, 1, 1]])
    assert ao.train(folder.config_file, {"total_steps": 200_400}, out=folder.path)["steps"] == 200_400


def test_a_users_environment_for_the_host_gets_a_process_for_each_trial():
    trials = write("grid: {env.id: ['tests.envs:Recall-v0']}\nseeds: 2", 40).trials
    assert all(trial.group for trial in trials) and sweep().exit_code == 0
    assert all("accel_opt train" in attempts(trial)[-1] for trial in trials)


def test_on_gpus_each_worker_gets_a_share_of_the_group_and_one_that_dies_loses_only_its_own(monkeypatch):
    jobs = []

    def give(worker, folders, pause_at):
        jobs.append((worker.lease.gpus, len(folders)))
        worker._take(folders)
        worker._pulse = type("Pulse", (), {"has_stopped": bool})
        for folder in folders[: 1 if len(jobs) == 1 else None]:
            folder.write_summary({"status": "done"})
        os.kill(worker._child.pid, signal.SIGKILL)

    monkeypatch.setattr(Machine, "here", lambda _: Machine([0, 1], ["a", "b"]))
    monkeypatch.setattr(os, "sched_setaffinity", lambda *_: None)  # This test may have been given only one core.
    monkeypatch.setattr(Worker, "give", give)
    Path("sweep.yaml").write_text("base: a2c_cartpole\nseeds: 7")
    output = sweep().output
    assert jobs == [(("a",), 4), (("b",), 3)] and "4 done, 3 failed" in output and "Ended by signal 9" in output


def test_a_group_that_a_killed_sweep_still_holds_is_taken_up_on_a_gpu(monkeypatch):
    Path("sweep.yaml").write_text("base: a2c_cartpole\nseeds: 2")
    with FOLDER.claimed(plan := load_plan("sweep.yaml")):
        locks, jobs = [try_lock(FOLDER.trial(trial.id).lock_file) for trial in plan.trials], []

    def begin(runner, job, *_):
        jobs.append(len(job))
        runner._waiting.clear()

    monkeypatch.setattr(Machine, "here", lambda _: Machine([0], ["a"]))
    monkeypatch.setattr(LocalRunner, "_begin", begin)
    monkeypatch.setattr(Board, "draw", lambda _: [lock.close() for lock in locks])
    sweep()
    assert jobs == [2]


# It ends the process once, as soon as a trial has finished.
DYING = """
import os, pathlib
from accel_opt import nn

def net(shape, rng):
    if any(pathlib.Path().glob("out/trials/*/summary.json")) and not os.path.exists("died"):
        pathlib.Path("died").touch()
        os._exit(9)
    return nn.Dense(shape[0], 2, rng=rng)
"""


def test_a_crash_in_a_slurm_job_fails_one_trial_and_the_next_job_tries_failures_again(monkeypatch):
    Path("dying.py").write_text(DYING)
    monkeypatch.syspath_prepend(Path.cwd())
    plan = write("grid: {network.builder: ['dying:net']}\nseeds: 4")
    folders = [FOLDER.trial(trial.id) for trial in plan.trials]
    with FOLDER.claimed(plan):
        Path("out/slurm").mkdir()
    Path("out/slurm/batch.json").write_text(json.dumps([slurm._entry(plan.trials, None)]))
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")
    assert slurm_job.main(Path("out/slurm/batch.json")) == 1
    assert [folder.status().state for folder in folders] == ["done", "failed", "done", "done"]
    folders[2].write_summary({"status": "failed", "error": "SaveError"})
    assert slurm_job.main(Path("out/slurm/batch.json")) == 0


def test_slurm_packs_a_group_only_beyond_its_jobs_and_a_job_runs_all_of_its_share(monkeypatch):
    plan = write("seeds: 6\nranks: [1, 2]")
    assert list(map(len, slurm._dealt(plan.trials, 256))) == [1] * 12
    jobs = slurm._dealt(plan.trials, 4)
    assert sorted(map(len, jobs)) == [1] * 6 + [3, 3] and {t.id for job in jobs for t in job} == {
        t.id for t in plan.trials
    }

    with FOLDER.claimed(plan):
        Path("out/slurm").mkdir()
    Path("out/slurm/batch.json").write_text(json.dumps([slurm._entry(job, None) for job in jobs]))
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
    assert slurm_job.main(Path("out/slurm/batch.json")) == 0
    assert [trial for trial in plan.trials if FOLDER.trial(trial.id).status().state == "done"] == jobs[1]
