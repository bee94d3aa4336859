"""Evaluation during training, and the best policy."""

import json
import shutil
import signal

import pytest
from click.testing import CliRunner

from accel_opt.cli import main
from accel_opt.experiment import evaluating
from accel_opt.experiment.run_folder import RunFolder
from tests.experiment.small_runs import EVALUATING, outcome, scores, train

pytestmark = pytest.mark.graphless
SAVING = EVALUATING | {"checkpoint.every_steps": 200}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """After each row, a copy of it is left as a kill would leave it."""
    folder = tmp_path_factory.mktemp("evaluating")
    train(folder / "whole", SAVING, lambda row: shutil.copytree(folder / "whole", folder / str(row["steps"])))
    return folder / "whole"


def scored(folder, *options):
    result = CliRunner().invoke(main, ["eval", str(folder), "--json", *options], catch_exceptions=False)
    return json.loads(result.output)


def test_it_changes_no_bit_of_a_run_and_keeps_the_policy_with_the_highest_score(whole, tmp_path):
    summary, logged = RunFolder(whole).summary(), scores(whole)
    plain = train(tmp_path)
    assert [plain[key] == summary[key] for key in ("params_sha256", "eval_returns")] == [True, True]
    assert not scores(tmp_path) and "best_steps" not in plain
    assert list(logged) == [*range(120, 800, 120), 800] and logged[800] == summary["eval_return_mean"]
    steps, score = max(logged.items(), key=lambda pair: pair[1])
    assert (summary["best_steps"], summary["best_eval_return_mean"]) == (steps, score) and len(set(logged.values())) > 3
    best = scored(whole, "--which", "best")
    assert (best["steps"], best["eval_return_mean"]) == (steps, score)


def test_a_killed_run_goes_back_to_the_best_of_its_checkpoint_and_ends_the_same(whole, monkeypatch):
    """Every evaluation beats the one before, so that each replaces the best."""
    play = evaluating.greedy_scores
    rising = iter(range(1000, 2000))
    folder, copy = whole.with_name("rising"), whole.with_name("killed")
    with monkeypatch.context() as patch:
        patch.setattr(
            evaluating, "greedy_scores", lambda *given: play(*given) | {"eval_return_mean": 1.0 * next(rising)}
        )
        train(folder, SAVING, lambda row: shutil.copytree(folder, copy) if row["steps"] == 720 else None)
    assert RunFolder(folder).summary()["best_steps"] == 800 and RunFolder(copy).best.latest().steps == 720
    shutil.rmtree(RunFolder(copy).checkpoints.paths()[-1])
    assert train(copy, SAVING, lambda row: False)["best_steps"] == 360

    train(killed := whole.with_name("360"), SAVING)
    assert outcome(killed) == outcome(whole)


@pytest.mark.parametrize("steps", [240, 800])
def test_an_evaluation_that_a_signal_cut_short_is_made_up_for(steps, whole, monkeypatch):
    def interrupted(*given):
        signal.raise_signal(signal.SIGINT)
        return play(*given)

    def arm(row):
        if row["steps"] == {240: 200, 800: 720}[steps]:
            monkeypatch.setattr(evaluating, "greedy_scores", interrupted)

    play, folder = evaluating.greedy_scores, whole.with_name(f"cut-{steps}")
    with pytest.raises(KeyboardInterrupt, match=f"step {steps}"):
        train(folder, SAVING, arm)
    assert steps not in scores(folder)
    monkeypatch.undo()
    train(folder, SAVING)
    assert outcome(folder) == outcome(whole)


def test_the_best_is_scored_anew_when_the_episodes_change_and_the_final_evaluation_counts(whole, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "run")
    summary = train(folder, {"total_steps": 840, "eval.max_steps": 2})
    assert (summary["best_steps"], summary["best_eval_return_mean"]) == (RunFolder(whole).summary()["best_steps"], 2)


def test_the_final_evaluation_of_a_run_that_no_longer_evaluates_on_the_way_can_be_its_best(tmp_path, monkeypatch):
    train(tmp_path, EVALUATING | {"total_steps": 40})
    monkeypatch.setattr(evaluating, "greedy_scores", lambda *_: {"eval_return_mean": 1e3})
    assert train(tmp_path, {"total_steps": 80})["best_steps"] == 80 == RunFolder(tmp_path).best.latest().steps
