"""Runs whose environment gives what cannot be learned from: they save, stop, and name the cause."""

import os
from pathlib import Path

import numpy as np
import pytest

from accel_opt.experiment.run_folder import RunFolder
from accel_opt.experiment.training import Run
from accel_opt.rl import support
from accel_opt.rl.faults import DataError
from accel_opt.rl.settings.dqn import DqnSettings
from tests import ranks
from tests.rl.driving import both_drivers, configure

pytestmark = pytest.mark.graphless

QUIET = {"eval": {"episodes": 0}, "log": {"every_steps": 20}}
DQN = {"name": "dqn", "n_step": 2, "learning_starts": 16, "batch_size": 4}


def spiky(agent, sections=QUIET, **kwargs):
    options = {"count": 4, "normalize_observations": True, "kwargs": {"when": 13} | kwargs}
    return configure("Spiky", agent, {"hidden": []}, steps=80, sections=sections, **options)


def test_once_the_environment_is_fixed_the_run_ends_as_if_it_had_never_failed(tmp_path, monkeypatch):
    config = spiky(DQN, spoils="observation", value="inf")
    with pytest.raises(FloatingPointError, match="Environment 0 of .*v0 gave an observation with inf at step 52,"):
        Run(config, "run", tmp_path / "harmed").train()
    folder = RunFolder(tmp_path / "harmed")
    assert (folder.summary()["status"], folder.checkpoints.latest().steps) == ("failed", 48)
    monkeypatch.setenv("MENDED", "1")
    for name in ("harmed", "whole"):
        Run(config, "run", tmp_path / name).train()
    harmed, whole = (RunFolder(tmp_path / name).checkpoints.latest().manifest["parts"] for name in ("harmed", "whole"))
    assert harmed == whole


def case_one_rank_gives_nan(world):
    os.environ["SPIKY_RANK"], errors = str(world.rank), {}
    for strategy in ("sync", "async"):
        config = spiky({"name": "a2c"}, QUIET | {"strategy": strategy, "total_steps": 10**9}, rank=1)
        folder = RunFolder(Path(os.environ["OUT"], strategy))
        with pytest.raises(FloatingPointError) as raised:
            Run(config, "run", folder.path).train()
        errors[strategy] = str(raised.value), folder.checkpoints.latest().steps
    return errors


def test_a_nan_on_one_rank_has_all_save_and_name_it(tmp_path):
    first, second = ranks.results(2, __name__, OUT=tmp_path)["one_rank_gives_nan"]
    assert first == second and first["sync"][1] == 40 <= first["async"][1]
    assert "Environment 2 of tests.envs:Spiky-v0 gave the reward nan at step 52," in first["sync"][0]
    assert "Environment 4 of tests.envs:Spiky-v0 gave the reward nan" in first["async"][0]


@pytest.mark.parametrize(
    ("rewards", "end", "options", "outside"),
    [
        ([10], "terminated", {}, False),
        ([10.1], "terminated", {}, True),
        ([-11], "terminated", {}, True),
        ([1] * 10, "terminated", {}, False),  # 9.56
        ([1] * 11, "terminated", {}, True),  # 10.47
        ([-20, 20], "terminated", {}, True),  # The second step's return.
        ([15, -8], None, {}, False),
        ([1] * 30, None, {}, True),
        ([1] * 5000, None, {"v_max": 100}, False),
        ([4, 4], "truncated", {}, False),
        ([9, 9, -9], None, {"gamma": 0}, False),
        ([11], None, {"gamma": 0}, True),
        ([25], "terminated", {"v_min": 20, "v_max": 30}, False),
    ],
)
def test_a_return_outside_the_support_is_noticed_and_no_other(rewards, end, options, outside):
    """An episode that ends is played three times."""
    last = np.arange(len(rewards)) == len(rewards) - 1
    columns = np.float32(rewards), last & (end == "terminated"), last & (end == "truncated")
    settings, watch = DqnSettings(name="dqn", **options), np.zeros((1, support.COLUMNS), np.float32)
    watch = support.watched(settings, settings.gamma, watch, *(np.tile(x, 3 if end else 1)[:, None] for x in columns))
    assert bool(support.objection(settings, watch, "Env")) == outside


@both_drivers
def test_categorical_dqn_stops_at_a_return_of_3_in_a_support_up_to_2(on_device, tmp_path):
    def run(**options):
        agent = DQN | {"categorical": True, "v_max": 2, "atoms": 3} | options
        config = configure("Counter", agent, {"hidden": []}, on_device=on_device, steps=96, sections=QUIET)
        return Run(config, "run", tmp_path).train()

    with pytest.raises(DataError, match="outside categorical DQN's support.*agent.v_max = 2"):
        run()
    saved = RunFolder(tmp_path).checkpoints.latest()
    assert saved.steps >= 24 and np.ravel(saved.read("env_0")["agent/watch"])[2]
    assert run(clip_returns=True)["status"] == "done"


@pytest.mark.parametrize("name", ["NormalizeObservation", "gymnasium.wrappers:NormalizeReward"])
def test_a_wrapper_whose_statistics_would_be_lost_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match="cannot be saved.*Set env.normalize_"):
        Run(configure("Counter", DQN, wrappers=[{"name": name}]), "run", tmp_path / "run")
    assert not list(tmp_path.iterdir())
