"""Configs of format 1 keep their meaning, their folders and their trial ids."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from accel_opt.cli import main
from accel_opt.experiment import migrate, yaml_reader
from accel_opt.experiment.config import AS_BEGUN, ConfigError
from accel_opt.experiment.loading import load_config
from accel_opt.experiment.run_folder import RunFolder
from accel_opt.experiment.sweep.folder import SweepFolder
from accel_opt.experiment.sweep.plan import load_plan
from tests import ranks

pytestmark = pytest.mark.graphless

STICKY = "env.kwargs.repeat_action_probability"
#: What release 0.1.0 gave as the fingerprint of a2c_pong, and of that with env.overlap.
OVERLAPPING_PONG = "7c827e2a8be7a67078243a017ce3df7fadadfd96ad2310b59550490071695a6e"
PONG = "a5b6b4868c6b8524710779fe3460ca0d410c4723af94822f2f0da7180ff63dcd"


def released(name, *overrides):
    """As that release wrote it."""
    data = load_config(name, overrides).model_dump(mode="json") | {"format": 1}
    later = ("on_device", "resume_seconds", *AS_BEGUN)
    data["env"] = {key: value for key, value in data["env"].items() if key not in later} | {"kwargs": {}}
    return data


def store(path, data, name="config.yaml"):
    path.mkdir(parents=True)
    (path / name).write_text(yaml_reader.dump(data))
    (path / "metrics.jsonl").touch()
    return path


def claimed(name, *overrides, out=None):
    folder = RunFolder.claim(out, name, RunFolder.as_begun(out, name, load_config(name, overrides)))
    folder.release()
    return folder.path


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_stored_atari_run_has_no_sticky_actions_and_keeps_its_folder():
    data = released("a2c_pong")
    path = store(Path(f"runs/a2c_pong-{PONG[:8]}"), data)
    config = RunFolder(path).config()
    assert config == load_config("a2c_pong") == load_config(path / "config.yaml")
    assert config.env.kwargs == {"repeat_action_probability": 0}
    assert claimed("a2c_pong") == claimed("a2c_pong", f"{STICKY}=0") == path != claimed("a2c_pong", "env.kwargs={}")
    with pytest.raises(ConfigError, match=f"{STICKY}: 0.0 there, 0.25 now"):
        claimed("a2c_pong", "env.kwargs={}", out=path)
    manifest = {"format": 1, "fingerprint": PONG}
    assert migrate.belongs_to(manifest, data, config) and not migrate.belongs_to(manifest, data | {"seed": 1}, config)


def test_a_stored_run_or_trial_with_overlap_goes_on_without_and_a_users_config_is_told_what_to_do():
    data = released("a2c_pong")
    data["env"]["overlap"] = True
    path = store(Path(f"runs/a2c_pong-{OVERLAPPING_PONG[:8]}"), data)
    config = RunFolder(path).config()
    assert config == load_config("a2c_pong") == load_config(path / "config.yaml") and claimed("a2c_pong") == path
    belongs = [migrate.belongs_to({"format": 1, "fingerprint": own}, data, config) for own in (OVERLAPPING_PONG, PONG)]
    assert belongs == [True, False]

    folder, stored = SweepFolder(Path("sweep")), "0123456789ab"
    store(folder.trial(stored).path, data, "trial.yaml")
    trials = {stored: {"seed": 0, "ranks": 1, "values": {}}}
    Path("sweep/sweep.json").write_text(json.dumps({"format": 1, "name": "sweep", "trials": trials}))
    Path("sweep.yaml").write_text("base: a2c_pong")
    assert folder.with_stored_ids(load_plan("sweep.yaml")).trials[0].id == stored
    with pytest.raises(ConfigError, match="'env.overlap=true': env.overlap has been removed. .*env.actor_learner"):
        load_config("a2c_pong", ["env.overlap=true"])


def test_a_file_that_no_run_wrote_is_not_migrated():
    Path("mine.yaml").write_text(
        "format: 1\ntotal_steps: 1\nenv.id: ALE/Pong-v5\nagent.name: a2c\noptimizer.learning_rate: 1"
    )
    assert load_config("mine.yaml").env.kwargs == {"repeat_action_probability": 0.25}


def test_a_stored_run_loses_the_keys_that_it_ignored_and_a_server_keeps_its_own():
    data = released("a2c_cartpole", "asynchronous.elastic_period=2")
    path = store(Path("runs/a2c_cartpole-0123abcd"), data)
    assert RunFolder(path).config().asynchronous.elastic_period == 2
    (path / "checkpoints/step_1").mkdir(parents=True)
    (path / "checkpoints/step_1/rank_0.safetensors").touch()
    assert claimed("a2c_cartpole") == path


def test_a_stored_atari_trial_keeps_its_id_and_a_sticky_one_does_not_take_it():
    folder, stored = SweepFolder(Path("sweep")), "0123456789ab"
    store(folder.trial(stored).path, released("a2c_pong"), "trial.yaml")
    trials = {stored: {"seed": 0, "ranks": 1, "values": {}}}
    Path("sweep/sweep.json").write_text(json.dumps({"format": 1, "name": "sweep", "trials": trials}))
    for text, kept in [("base: a2c_pong", True), (f"base: a2c_pong\nset: {{{STICKY}: 0.25}}", False)]:
        Path("sweep.yaml").write_text(text)
        assert (folder.with_stored_ids(load_plan("sweep.yaml")).trials[0].id == stored) == kept


def test_a_stored_trial_keeps_its_id_when_only_the_meaning_of_auto_has_changed():
    folder, stored = SweepFolder(Path("sweep")), "0123456789ab"
    store(folder.trial(stored).path, released("ppo_pendulum"), "trial.yaml")
    trials = {stored: {"seed": 0, "ranks": 1, "values": {}}}
    Path("sweep/sweep.json").write_text(json.dumps({"format": 1, "name": "sweep", "trials": trials}))
    for text, kept in [("base: ppo_pendulum", True), ("base: ppo_pendulum\nset: {env.rescale_actions: true}", False)]:
        Path("sweep.yaml").write_text(text)
        assert (folder.with_stored_ids(load_plan("sweep.yaml")).trials[0].id == stored) == kept


def test_auto_does_not_take_over_a_run_that_was_given_the_old_meaning():
    old = "env.rescale_actions=false"
    path = store(claimed("ppo_pendulum", old), load_config("ppo_pendulum", [old]).model_dump())
    assert claimed("ppo_pendulum", old) == path != claimed("ppo_pendulum")


@pytest.mark.parametrize("name", ["board", "parts"])
def test_a_stored_policy_sees_and_acts_as_it_did_and_goes_on_by_the_same_command(name, tmp_path, monkeypatch):
    """Release 0.1.0 wrote the runs, by `accel-opt train NAME.yaml`. Never write them anew."""

    def command(*arguments):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    shutil.copytree(ranks.ROOT / "tests/fixtures/release_1_spaces", tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(sys, "path", list(sys.path))  # The commands add the working folder.
    [path] = Path("runs").glob(f"{name}-*")
    recorded, before = RunFolder(path).summary()["eval_returns"], RunFolder(path).config()
    assert json.loads(command("eval", str(path), "--json"))["eval_returns"] == pytest.approx(recorded, abs=1e-3)
    assert f"into {path}, from step 32" in command("train", f"{name}.yaml", "total_steps=36")
    assert RunFolder(path).config().env.to_json() == before.env.to_json()
    assert "holds this run, finished" in command("train", f"{name}.yaml", "total_steps=36", "--out", str(path))


@pytest.mark.parametrize("suffix", [".old", "_backup", "-old", " copy", "-20260101", "2"])
def test_a_renamed_folder_is_not_the_run(suffix):
    path = claimed("a2c_cartpole")
    store(Path(f"{path}{suffix}"), load_config("a2c_cartpole").model_dump(mode="json"))
    assert claimed("a2c_cartpole") == path
