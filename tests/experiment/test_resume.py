"""Runs that are stopped, killed or out of disk, on real ranks."""

import itertools
import json
import os
import shutil
import signal

import numpy as np
import pytest

from accel_opt.experiment import saving
from accel_opt.experiment.loading import load_config
from accel_opt.experiment.rank_times import ACTIVITIES, read_rank_times
from accel_opt.experiment.run_folder import RunFolder
from accel_opt.sync.waiting import poll
from tests import ranks
from tests.experiment import resume_jobs

# The first test waits for four jobs, whose ranks may share a core.
pytestmark = [pytest.mark.graphless, pytest.mark.timeout(900)]

SIZES = {1: None, 2: 2}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """``before/<ranks>`` is as the interruptions left it, and ``after/<ranks>`` as the resumed runs did."""
    out = tmp_path_factory.mktemp("runs")
    for size, launched in SIZES.items():
        status, output = ranks.run(
            launched, "-m", "tests.experiment.resume_jobs", "interrupt", out / f"after/{size}", timeout=400
        )
        assert status != 0 and output.count("The run goes on") == 2 and "Traceback" not in output, output
    shutil.copytree(out / "after", out / "before")
    for size, launched in SIZES.items():
        shutil.copytree(out / f"before/{3 - size}/dqn-term", out / f"after/{size}/dqn-moved")
        shutil.copytree(out / f"before/{3 - size}/dqn_device-kill", out / f"after/{size}/dqn_device-moved")
        status, output = ranks.run(
            launched, "-m", "tests.experiment.resume_jobs", "resume", out / f"after/{size}", timeout=400
        )
        assert status == 0 and "did not come back" not in output, output
    return out


def untimed(folder):
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    summary, timed = RunFolder(folder).summary(), ("time", "slow_rank", "folder")
    return [{k: v for k, v in record.items() if "second" not in k and k not in timed} for record in [*rows, summary]]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    ("name", "status", "steps"),
    [
        ("ppo-term", "interrupted", 768),
        ("dqn-term", "interrupted", 768),
        ("ppo-kill", None, 624),
        ("dqn-kill", None, 624),
        ("ppo_device-kill", None, 624),
        ("dqn_device-kill", None, 624),
        ("dqn-full", "failed", 624),
    ],
)
def test_a_resumed_run_ends_bit_identical_with_the_same_log(out, size, name, status, steps):
    before = RunFolder(out / f"before/{size}/{name}")
    assert ((before.summary() or {}).get("status"), before.checkpoints.latest().steps) == (status, steps)
    resumed, whole = out / f"after/{size}/{name}", out / f"after/{size}/{name.partition('-')[0]}-whole"
    assert untimed(resumed) == untimed(whole) and untimed(whole)[-1]["status"] == "done"
    assert untimed(whole)[-1]["on_device"] == ("device" in name)
    ours, theirs = (RunFolder(folder).checkpoints.latest().manifest["parts"] for folder in (resumed, whole))
    assert ours == theirs  # The hashes of all that a checkpoint holds.
    assert len(os.listdir(resumed / "checkpoints")) == 3  # noqa: PTH208
    by_rank, time = read_rank_times(resumed).seconds, RunFolder(resumed).summary()["time"]
    assert len(by_rank) == size and by_rank.mean(axis=0) == pytest.approx([time[name] for name in ACTIVITIES], abs=0.01)


def test_a_falling_epsilon_goes_on_where_it_stood(tmp_path):
    agent = [
        "learning_starts=100",
        "train_every=48",
        "updates=1",
        "double=false",
        "epsilon_steps=2000",
        "epsilon_end=0",
    ]
    quick = ["network.hidden=[]", "optimizer.update_method=sgd", "env.normalize_observations=false"]
    config = load_config("dqn_cartpole", [*resume_jobs.COMMON, *quick, *(f"agent.{key}" for key in agent)])
    stopped = resume_jobs.train(tmp_path, lambda _: signal.raise_signal(signal.SIGTERM), config)
    assert (stopped["steps"], resume_jobs.train(tmp_path, config=config)["status"]) == (768, "done")
    later = [row for row in RunFolder(tmp_path).rows() if row["steps"] > 768]
    for before, row in itertools.pairwise([{"steps": 624}, *later]):  # A row has the mean since the one before.
        assert 1 - row["steps"] / 2000 < row["epsilon"] <= 1 - before["steps"] / 2000
    assert len(later) >= 3


@pytest.mark.parametrize("size", SIZES)
def test_the_kill_came_in_the_middle_of_a_save(out, size):
    [partial] = (out / f"before/{size}/dqn-kill/checkpoints").glob(".step_*912.partial")
    assert (partial / "env_1.safetensors").exists() and not (partial / "env_2.safetensors").exists()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("agent", "stop", "count"), [("dqn", "term", 3), ("dqn_device", "kill", 48)])
def test_on_other_ranks_each_environment_keeps_its_replay(out, size, agent, stop, count):
    folder = RunFolder(out / f"after/{size}/{agent}-moved")
    assert [folder.summary()[key] for key in ("status", "steps", "ranks")] == ["done", 1440, size]
    assert [row["updates"] for row in folder.rows()] == [
        row["updates"] for row in untimed(out / f"after/1/{agent}-whole")[:-1]
    ]
    assert folder.checkpoints.paths()[0].name.endswith("912")
    earlier = RunFolder(out / f"before/{3 - size}/{agent}-{stop}").checkpoints.latest()
    later, ring = type(earlier).open(folder.checkpoints.paths()[0]), 500 // count
    assert earlier.has("env_1") == later.has("env_1") == (count == 3)
    for old, new in zip(*(saving._envs(checkpoint, range(count)) for checkpoint in (earlier, later)), strict=True):
        written = (old["agent/replay/cursor"] + np.arange((later.steps - earlier.steps) // count)) % ring
        before, after = old["agent/replay/observations"], new["agent/replay/observations"]
        assert len(written) < len(before) == ring
        assert np.flatnonzero((before != after).any(axis=(1, 2))).tolist() == sorted(written)


def test_a_signal_to_mpirun_saves_and_async_goes_on_from_the_central_state(tmp_path):
    command = ["-m", "accel_opt", "train", "a3c_cartpole", "network.hidden=[8]", "total_steps=1e9", "--out", tmp_path]
    folder, reached = RunFolder(tmp_path), [0]
    for number in (signal.SIGTERM, signal.SIGINT):
        with ranks.started(2, *command) as process:
            greeting = process.stdout.readline()
            assert greeting.startswith("Training") and (f"from step {reached[-1]:,}" in greeting) == bool(reached[-1])
            rows = len(folder.rows())
            assert poll(lambda rows=rows: len(folder.rows()) > rows + 1, 60) and folder.is_running()
            process.send_signal(number)
            output = process.communicate(timeout=60)[0]
        checkpoint = folder.checkpoints.latest()
        assert folder.summary()["status"] == "interrupted" and "Interrupted" in output, output
        assert checkpoint.steps == folder.summary()["steps"] > reached[-1]
        assert checkpoint.read("team")["optimizer/steps"] == checkpoint.steps // 40  # An update for each round.
        reached.append(checkpoint.steps)
    steps = [row["steps"] for row in folder.rows()]
    assert steps == sorted(set(steps))
