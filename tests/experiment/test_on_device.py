"""Whole runs on the device path, on one rank."""

import json

import gymnasium.envs.classic_control
import numpy as np
import pytest
from click.testing import CliRunner

from accel_opt.cli import main
from accel_opt.experiment import saving
from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.loading import load_config
from accel_opt.experiment.placing import obstacle
from accel_opt.experiment.run_folder import RunFolder
from accel_opt.experiment.training import Run
from accel_opt.rl.group import Group
from tests.rl.driving import configure, make

pytestmark = [pytest.mark.device, pytest.mark.graphless]

SMALL = ["total_steps=400", "network.hidden=[]", "eval.episodes=2", "log.every_steps=200"]
DQN = {"name": "dqn", "prioritized": True, "n_step": 3, "learning_starts": 24, "train_every": 12, "batch_size": 8}
DQN |= {"target_period": 100}


def periods(log, checkpoint):
    return {"log": {"every_steps": log}, "checkpoint": {"every_steps": checkpoint, "keep": 9}, "eval": {"episodes": 0}}


def tickets(count):
    driver = make("Lottery", {"name": "a2c"}, {"hidden": []}, on_device=True, count=count)
    return [float(env["game/observations"][0]) for env in driver.env_states()]


@pytest.mark.parametrize(
    ("overrides", "on_device", "why"),
    [
        ([], True, None),
        (["env.on_device=true"], True, None),
        (["env.on_device=false"], False, None),
        (["env.wrappers=[{name: RecordEpisodeStatistics}]"], False, "env.wrappers are Gymnasium's"),
    ],
)
def test_the_command_and_the_summary_say_where_the_environments_step(overrides, on_device, why, tmp_path):
    result = CliRunner().invoke(main, ["train", "a2c_cartpole", *SMALL, *overrides, "--out", str(tmp_path)])
    said = [line for line in result.output.splitlines() if "on the host" in line]
    assert result.exit_code == 0 and said == [f"The environments step on the host: {why}."] * bool(why), result.output
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["on_device"] is on_device
    assert (summary["time"]["compiled"] > 0, summary["time"]["environment"] > 0) == (on_device, not on_device)


@pytest.mark.parametrize(
    ("override", "why"),
    [
        ("env.id=tests.envs:Counter-v0", "tests.envs:Counter-v0 has no device version"),
        ("env.workers=1", "env.workers step environments on the host"),
        ("env.kwargs.render_mode=rgb_array", "the device version of CartPole-v1 takes no env.kwargs.render_mode"),
        ("strategy=async", "async workers push to their store between rounds"),
    ],
)
def test_what_sends_auto_to_the_host_is_refused_under_true(override, why, tmp_path):
    assert obstacle(load_config("a2c_cartpole", [override]), asynchronous="async" in override) == why
    with pytest.raises(ConfigError, match=f"env.on_device is true, but {why}. Leave it at auto."):
        Run(load_config("a2c_cartpole", [override, "env.on_device=true"]), "run", tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_the_final_score_is_played_in_gymnasiums_environment(tmp_path, monkeypatch):
    def step(self, action):
        return np.zeros(4, np.float32), -7.0, True, False, {}

    monkeypatch.setattr(gymnasium.envs.classic_control.CartPoleEnv, "step", step)
    summary = Run(load_config("a2c_cartpole", SMALL), "run", tmp_path).train()
    assert summary["on_device"] and summary["eval_returns"] == [-7, -7]
    row = RunFolder(tmp_path).rows()[-1]
    assert row["return_mean"] == row["length_mean"] > 7


def test_where_no_episode_ever_ends_the_figures_are_null_and_the_evaluation_ends(tmp_path):
    sections = periods(200, 1000) | {"eval": {"episodes": 2, "max_steps": 9}}
    config = configure("Lottery", {"name": "a2c"}, {"hidden": []}, on_device=True, steps=400, sections=sections)
    assert Run(config, "run", tmp_path).train()["eval_returns"] == [9, 9]
    rows = RunFolder(tmp_path).rows()
    assert [(row["episodes"], row["return_mean"], row["length_mean"]) for row in rows] == [(0, None, None)] * 2


@pytest.mark.parametrize(("spoils", "named"), [("reward", "the reward"), ("observation", "an observation with")])
def test_a_nan_from_one_environment_is_named_and_the_rounds_before_it_are_saved(spoils, named, tmp_path):
    env = {"kwargs": {"loser": tickets(8)[5], "when": 33, "spoils": spoils}, "normalize_observations": True}
    config = configure("Lottery", {"name": "a2c"}, {"hidden": []}, on_device=True, sections=periods(40, 160), **env)
    run = Run(config, "run", tmp_path)
    with pytest.raises(FloatingPointError, match=f"Environment 5 of .*Lottery gave {named} nan at step 264"):
        run.train()
    learner, checkpoint = run.driver.state.learner, run.folder.checkpoints.latest()
    assert int(learner.steps) == 6 and np.isfinite(learner.params).all()
    assert (run.folder.summary()["status"], checkpoint.steps) == ("failed", 240)
    parts = [checkpoint.read(name) for name in checkpoint.manifest["parts"]]
    assert all(np.isfinite(x).all() for part in parts for x in part.values() if isinstance(x, np.ndarray))
    assert [row["steps"] for row in run.folder.rows()][:4] == [40, 80, 120, 160]
    assert all(row["steps"] < 264 and np.isfinite(row["loss"]) for row in run.folder.rows())


@pytest.mark.parametrize("accumulate", [1, 3])
def test_other_periods_and_a_run_that_is_extended_give_the_same_bits(accumulate, tmp_path):
    """The replay is no longer than its run, so it grows with each extension: the first comes before a whole window."""

    def train(name, steps, log, checkpoint):
        agent = DQN | {"priority_beta": 1}  # Nothing may depend on total_steps.
        sections = periods(log, checkpoint) | {"optimizer": {"learning_rate": 0.01}, "sync": {"accumulate": accumulate}}
        options = {"on_device": True, "steps": steps, "sections": sections, "count": 12, "kwargs": {"wind": 0.3}}
        run = Run(configure("Ledge", agent, {"hidden": []}, **options), "run", tmp_path / name)
        digest, parts = run.train()["params_sha256"], run.folder.checkpoints.latest().manifest["parts"]
        return digest, parts

    whole = train("whole", 600, 600, 1000)
    assert train("periods", 600, 12, 84) == whole
    assert train("parts", 12, 600, 1000) != train("parts", 120, 600, 1000) != whole
    assert train("parts", 600, 600, 1000) == whole


@pytest.mark.parametrize("edge", [2**24, 2**31])
def test_counts_schedules_periods_and_moments_go_on_past(edge, tmp_path):
    def open_run(steps):
        agent = DQN | {"replay_size": 48, "epsilon_steps": edge + 240, "epsilon_end": 0}
        options = {"steps": steps, "sections": periods(100, 250), "count": 4, "normalize_observations": True}
        return Run(configure("Counter", agent, {"hidden": []}, on_device=True, **options), "run", tmp_path)

    (first := open_run(48)).train()
    checkpoints, start = first.folder.checkpoints, edge - 240
    early = checkpoints.latest()
    parts = {name: early.read(name) for name in early.manifest["parts"]}
    parts["rank_0"]["own_steps"] = start
    moments = {"mean": [100], "variance": [4], "mean_rest": [0], "variance_rest": [0]}
    parts["team"] |= {f"observations/{name}": np.float32(value) for name, value in moments.items()}
    parts["team"] |= {"observations/count": np.array(start), "optimizer/steps": np.array(edge - 20)}
    notes = {key: early.manifest[key] for key in ("ranks", "time", "fingerprint", "placement")}
    checkpoints.save(start, parts.items(), notes, Group(None), 1)

    run = open_run(edge + 240)
    assert run.train()["steps"] == edge + 240
    ends = range(start + 12, edge + 241, 12)
    logged = [end for end in ends if end % 100 < 12 or end == ends[-1]]
    rows = [row for row in run.folder.rows() if row["steps"] > start]
    assert [(row["steps"], row["updates"]) for row in rows] == [(n, edge - 20 + (n - start) // 12) for n in logged]
    assert [int(path.name[5:]) for path in checkpoints.paths()[1:]] == sorted(
        {n for n in ends if n % 250 < 12} | {ends[-1]}
    )
    for before, row in zip([start, *logged], rows, strict=False):
        left = edge + 240 - np.arange(before, row["steps"], 12).mean()
        assert row["epsilon"] == pytest.approx(left / (edge + 240), rel=1e-4, abs=0)
    plans = run.agent.plan(np.array(ends), np.array(ends))
    np.testing.assert_allclose(plans["rate"], 0.01 * (ends[-1] - np.array(ends)) / ends[-1], rtol=1e-4)
    assert plans["copies"].tolist() == [(end + 12) % 100 < 12 for end in ends]
    saved = checkpoints.latest().read("team")
    mean, variance = (
        saved[f"observations/{x}"].astype(float) + saved[f"observations/{x}_rest"] for x in list(moments)[:2]
    )
    share = 480 / (start + 480)  # Those are 0, 1 and 2 in turn.
    assert saved["observations/count"] == edge + 240
    assert mean - 100 == pytest.approx(-99 * share, rel=1e-3)
    assert variance - 4 == pytest.approx(share * (2 / 3 - 4 + (1 - share) * 99**2), rel=1e-3)


def test_the_replay_stays_in_one_place_across_chunks_and_saves(tmp_path):
    agent = DQN | {"replay_size": 200_000}
    config = configure("Ledge", agent, {"hidden": []}, on_device=True, steps=10**6, sections=periods(8, 32))
    run, places = Run(config, "run", tmp_path), []

    def look(row):
        replay = run.driver.state.replay
        places.append(tuple(x.unsafe_buffer_pointer() for x in (replay.observations, replay.scalars, replay.tree[0])))
        if row["steps"] > 100:
            raise StopIteration

    with pytest.raises(StopIteration):
        run.train(look)
    assert len(run.folder.checkpoints.paths()) == 3 and len(set(places)) == 1


def test_parts_of_many_environments_can_be_dealt_to_any_ranks(tmp_path, monkeypatch):
    monkeypatch.setattr("accel_opt.rl.drivers.device._PART_BYTES", 1)
    config = configure(
        "Lottery", {"name": "a2c"}, {"hidden": []}, on_device=True, steps=1, sections=periods(9, 9), count=35
    )
    (run := Run(config, "run", tmp_path)).train()
    checkpoint, expected = run.folder.checkpoints.latest(), tickets(35)
    assert sum(name.startswith("env_") for name in checkpoint.manifest["parts"]) == 12 and len(set(expected)) == 35
    for share in [range(35), range(17), range(17, 35), range(4, 5), range(34, 35)]:
        found = [env["game/observations"][0] for env in saving._envs(checkpoint, share)]
        assert found == [expected[env] for env in share]
