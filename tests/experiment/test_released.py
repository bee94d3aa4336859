"""What release 0.1.0 stored still opens, by the commands and calls that its users know.

That release wrote everything in tests/fixtures/release_1, under PyTensor, and recorded.json has its commands and
their results. Only the Pendulum run and one trial are finished: SIGTERM stopped the others. Never write them anew.
"""

import contextlib
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import safetensors.numpy
from click.testing import CliRunner

import accel_opt as ao
from accel_opt.cli import main
from accel_opt.experiment.loading import load_config
from accel_opt.experiment.run_folder import RunFolder
from accel_opt.rl.seeds import Stream, derive_seed
from tests import ranks
from tests.experiment import released_optimizers

FIXTURES = ranks.ROOT / "tests/fixtures/release_1"
RECORDED = json.loads((FIXTURES / "recorded.json").read_text())
RUNS = RECORDED["runs"]


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    """The user's, as that release left it. No command names its --out, so each has to find its folder by itself."""
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "work"))
    monkeypatch.setattr(sys, "path", list(sys.path))  # The commands add the working folder.
    yield
    assert set(Path("runs").iterdir()) == {Path(run["folder"]) for run in [*RUNS.values(), RECORDED["sweep"]]}


def command(*arguments, processes=1):
    if processes > 1:
        status, output = ranks.run(processes, "-m", "accel_opt", *arguments)
    else:
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        status, output = result.exit_code, result.output
    assert status == 0, output
    return output


def rows(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def contents(folder):
    """But for the config that a sweep writes for its trials on every call."""
    files = (file for file in Path(folder).rglob("[!.]*") if file.is_file() and file.name != "trial.yaml")
    return {file: file.read_bytes() for file in files}


def assert_went_on(folder, output, total_steps=4096):
    stored, earlier = summary(FIXTURES / folder)["steps"], rows(FIXTURES / folder)
    assert 0 < stored < total_steps and f"from step {stored:,}" in output, output
    kept, later = rows(folder)[: len(earlier)], rows(folder)[len(earlier) :]
    assert kept == earlier and later[0]["steps"] > stored and later[0]["updates"] > earlier[-1]["updates"]
    assert not later[-1].get("skipped_updates")
    result = summary(folder)
    assert result["status"] == "done" and result["steps"] >= total_steps and np.isfinite(result["eval_return_mean"])
    assert result["params_sha256"] != summary(FIXTURES / folder)["params_sha256"]


@pytest.mark.parametrize("name", RUNS)
def test_eval_gives_the_recorded_returns(name):
    folder, recorded = RUNS[name]["folder"], RUNS[name]["eval"]
    before, result = contents(folder), json.loads(command("eval", folder, "--json").splitlines()[-1])
    assert result["steps"] == recorded["steps"] and contents(folder) == before
    assert result["eval_returns"] == pytest.approx(recorded["eval_returns"], rel=1e-3)


@pytest.mark.parametrize(
    "name", [pytest.param("recurrent_ppo", marks=pytest.mark.graphless), "n_step_dqn", "acktr", "a3c"]
)
def test_an_interrupted_run_goes_on_by_the_same_command(name):
    run = RUNS[name]
    assert_went_on(run["folder"], command(*run["command"], processes=run["ranks"]))


@pytest.mark.graphless
@pytest.mark.parametrize("name", ["pendulum", "recurrent_ppo", "server"])
def test_a_loaded_policy_plays_the_recorded_episode_in_gymnasium_and_changes_no_file(name):
    folder = RUNS[name]["folder"]
    before, policy, config = contents(folder), ao.load_policy(folder), RunFolder(Path(folder)).config()
    env = gym.make(config.env.id)
    observation, _ = env.reset(seed=derive_seed(config.seed, Stream.EVALUATION_ENV, 0))
    score, state = 0.0, policy.initial_state(1)
    for _ in range(config.eval.max_steps or env.spec.max_episode_steps):
        actions, state = policy.step(observation[None], state, [False])
        observation, reward, terminated, truncated, _ = env.step(actions[0])
        score += reward
        if terminated or truncated:
            break
    assert score == pytest.approx(RUNS[name]["eval"]["eval_returns"][0], rel=1e-3) and contents(folder) == before


@pytest.mark.graphless
def test_a_run_whose_config_has_changed_in_place_goes_on_by_the_command_in_the_error():
    run = RUNS["n_step_dqn"]
    file = Path(run["command"][1])
    file.write_text(file.read_text() + "\nagent.gamma: 0.5\n")
    refusal = CliRunner().invoke(main, [*run["command"], "--out", run["folder"]])
    assert refusal.exit_code == 1 and "agent.gamma: 0.99 there, 0.5 now" in refusal.output
    advice = shlex.split(refusal.output.partition("as it was: accel-opt ")[2])
    assert advice == ["train", f"{run['folder']}/config.yaml", "--out", run["folder"]]
    assert_went_on(run["folder"], command(*advice))


@pytest.mark.graphless
@pytest.mark.parametrize("name", RUNS)
def test_each_runs_own_config_continues_it(name):
    folder = Path(RUNS[name]["folder"])
    config = RunFolder.as_begun(folder, "config", load_config(folder / "config.yaml"))
    with contextlib.ExitStack() as stack:
        stack.callback((claimed := RunFolder.claim(folder, "config", config)).release)
        assert claimed.latest_checkpoint(config).steps == RUNS[name]["eval"]["steps"]


def test_a_finished_run_is_not_run_again_but_can_be_extended():
    run = RUNS["pendulum"]
    before = contents(run["folder"])
    assert "holds this run, finished" in command(*run["command"]) and contents(run["folder"]) == before
    longer = [word.replace("total_steps=2048", "total_steps=2560") for word in run["command"]]
    assert_went_on(run["folder"], command(*longer), total_steps=2560)


@pytest.mark.graphless
def test_a_server_goes_on_by_the_same_command():
    run = RUNS["server"]
    with ranks.started(None, "-m", "accel_opt", *run["command"]) as server:
        greeting = next((line for line in server.stdout if "tcp://" in line), "")
        command("train", "a3c.yaml", "--connect", re.search(r"tcp://127\.0\.0\.1:\d+", greeting)[0], "--out", "worker")
        output, _ = server.communicate(timeout=120)
    assert server.returncode == 0, output
    assert_went_on(run["folder"], greeting)


@pytest.mark.graphless
def test_a_sweep_keeps_its_trial_ids_and_runs_only_what_is_left():
    sweep = RECORDED["sweep"]
    finished, interrupted, unstarted = (
        Path(sweep["folder"], "trials", sweep["trials"][state]) for state in ("finished", "interrupted", "unstarted")
    )
    before = contents(finished)
    status, output = ranks.run(None, "-m", "accel_opt", *sweep["command"])
    assert status == 0, output
    assert set(finished.parent.iterdir()) == {finished, interrupted, unstarted}
    assert set(json.loads(Path(sweep["folder"], "sweep.json").read_text())["trials"]) == set(sweep["trials"].values())
    assert contents(finished) == before and summary(unstarted)["status"] == "done"
    assert_went_on(interrupted, (interrupted / "output.log").read_text())


@pytest.mark.parametrize("name", ["kfac", "accumulating"])
def test_a_state_dict_loads_and_takes_the_recorded_steps(name):
    """Each is from after five calls. Two ranks left the accumulation half done, and one takes over both their rows."""
    optimizer, params = getattr(released_optimizers, name)()
    optimizer.load_state_dict(safetensors.numpy.load_file(f"{name}.safetensors"))
    values = released_optimizers.steps(optimizer, params, range(5, 9))
    np.testing.assert_allclose(values, RECORDED["next_parameters"][name], atol=2e-5)
