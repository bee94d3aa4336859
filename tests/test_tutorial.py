"""The tutorial's code. scripts/install-check also types each of its commands."""

import json
import runpy
import sys

import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file

from accel_opt.cli import main
from accel_opt.experiment.loading import load_config
from accel_opt.experiment.training import Run
from tests import ranks, tutorial

pytestmark = pytest.mark.graphless


@pytest.fixture
def folder(tmp_path, monkeypatch):
    tutorial.write_files(tmp_path)
    (tmp_path / "sync.py").write_text("OWNER = 'the user'\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    monkeypatch.setenv("PYTHONPATH", ranks.environment()["PYTHONPATH"])
    yield tmp_path
    for name in ("corridor", "rules", "corners"):
        sys.modules.pop(name, None)


def test_the_dqn_learns(folder):
    assert runpy.run_path("my_dqn.py")["length"] > 50  # A random policy lasts 22 steps.


def test_the_environment_and_the_rule_reach_a_trials_ranks_and_their_workers(folder):
    assert "6 trials: 6 pending" in CliRunner().invoke(main, ["sweep", "compare.yaml", "--dry-run"]).output
    (folder / "click.py").write_text("raise SystemExit('a file in the working folder hid an installed module')")
    (folder / "numpy.py").write_text((folder / "click.py").read_text())
    (folder / "one.yaml").write_text("{base: corridor.yaml, ranks: 2, set: {env.workers: 1, total_steps: 2000}}")
    result = CliRunner().invoke(main, ["sweep", "one.yaml"])
    assert result.exit_code == 0, result.output
    [trial] = (folder / "runs/one/trials").iterdir()
    summary = json.loads((trial / "summary.json").read_text())
    assert (summary["ranks"], summary["eval_return_mean"]) == (2, -5)
    state = load_file(max(trial.glob("checkpoints/*/team.safetensors")))
    assert any(value.any() for key, value in state.items() if key.startswith("optimizer/custom/"))
    assert "corridor:Corridor" in (folder / "runs/one/report.html").read_text()


def test_a_run_with_the_rule_resumes_exactly(folder):
    small = ["network.hidden=[]", "optimizer.schedule=constant", "agent.learning_starts=100", "eval.episodes=0"]

    def train(out, steps):
        config = load_config("corridor.yaml", [*small, f"total_steps={steps}"])
        return Run(config, "run", folder / out).train()["params_sha256"]

    assert train("parts", 512) != train("parts", 1024) == train("whole", 1024)


def test_a_users_network_learns_masked_actions_from_python_and_its_onnx_file_plays(folder, capsys):
    assert runpy.run_path("train_corners.py")["summary"]["eval_return_mean"] > 0.7
    shown = capsys.readouterr().out
    assert all(f"{name}=" in shown for name in ("is_success", "eval_return_mean", "approx_kl", "explained_variance"))
    [export] = [line.split()[1:] for line in tutorial.commands() if line.startswith("accel-opt export")]
    result = CliRunner().invoke(main, export)
    assert result.exit_code == 0, result.output
    played = runpy.run_path("play_corners.py")
    assert played["arrived"] and played["steps"] <= 4
