import json

import pytest
import safetensors.numpy
from click.testing import CliRunner

from accel_opt.cli import main
from accel_opt.experiment.loading import load_config
from accel_opt.experiment.run_folder import RunFolder
from accel_opt.experiment.summary import params_sha256
from accel_opt.experiment.training import Run
from accel_opt.rl.state import inside
from tests import ranks

SMALL = ["total_steps=400", "network.hidden=[]", "eval.episodes=2", "log.every_steps=100"]


def read(folder):
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return json.loads((folder / "summary.json").read_text()), rows


def test_the_main_job_learns_on_two_ranks_and_fills_its_folder(tmp_path):
    overrides = ["checkpoint.every_steps=20_000", "checkpoint.keep=2"]
    config = ranks.ROOT / "configs/ppo_cartpole.yaml"
    status, output = ranks.run(2, "-m", "accel_opt", "train", config, *overrides, "--out", tmp_path)
    assert status == 0 and "Transport: shared_memory" in output, output
    summary, rows = read(tmp_path)
    assert (summary["status"], summary["steps"], summary["ranks"]) == ("done", 100_096, 2)
    assert summary["eval_return_mean"] > 200 and summary["steps_per_second"] > 0  # A random policy gets 22.
    steps = [row["steps"] for row in rows]
    assert steps == sorted(set(steps)) and steps[-1] == 100_096
    assert load_config(tmp_path / "config.yaml") == load_config(config, overrides)
    _, last = RunFolder(tmp_path).checkpoints.paths()
    params = inside("optimizer/params", safetensors.numpy.load_file(last / "team.safetensors"))
    in_order = sorted(params, key=lambda key: int(key.split(":")[0]))
    assert params_sha256(params[key] for key in in_order) == summary["params_sha256"]
    time = summary["time"]
    assert summary["on_device"] and min(time[name] for name in ("compiled", "communication", "waiting", "other")) > 0
    assert sum(time.values()) == pytest.approx(summary["seconds"])


def test_a_seed_decides_the_run_and_statistics_do_not_change_it(tmp_path):
    def train(name, *overrides):
        return Run(load_config("a2c_cartpole", [*SMALL, *overrides]), name, tmp_path / name).train()["params_sha256"]

    assert train("a") == train("b", "optimizer.statistics=true") != train("c", "seed=1")
    assert read(tmp_path / "b")[1][0]["step_norm/policy.W"] > 0


def test_a_failure_is_recorded(tmp_path):
    overrides = [*SMALL, "env.id=tests.envs:Counter-v0", "env.kwargs.fail_at=8"]
    with pytest.raises(OSError, match="simulator"):
        Run(load_config("a2c_cartpole", overrides), "run", tmp_path).train()
    summary, _ = read(tmp_path)
    assert (summary["status"], summary["steps"], summary["error"]) == ("failed", 40, "OSError: the simulator broke")


@pytest.mark.parametrize(("override", "named"), [("env.id=Nothing-v0", "'Nothing-v0'"), ("agnet.x=1", "'agnet'")])
def test_a_mistake_gets_a_message_and_no_folder(override, named, tmp_path):
    result = CliRunner().invoke(main, ["train", "ppo_cartpole", override, "--out", str(tmp_path / "run")])
    assert result.exit_code == 1 and named in result.output
    assert not list(tmp_path.iterdir())


def test_rainbow_updates_on_real_atari_frames(tmp_path):
    small = ["network.conv=small", "network.hidden=[8]", "agent.batch_size=4", "agent.learning_starts=40"]
    run = Run(load_config("eps_rainbow_pong", [*small, "total_steps=80", "eval.episodes=0"]), "pong", tmp_path)
    filters = run.agent.network.get_params()[0]
    before = filters.get_value()
    assert run.train()["status"] == "done"
    [row] = read(tmp_path)[1]
    assert (row["updates"], row["skipped_updates"], row["return_mean"]) == (11, 0, None)
    assert (filters.get_value() != before).any()
