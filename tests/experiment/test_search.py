"""Adaptive search. But for the last test, trials are a formula whose best is known, written straight into folders."""

import contextlib
import csv
import io
import json
import math
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console

from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.loading import load_config
from accel_opt.experiment.report import write_report
from accel_opt.experiment.search.searching import Search
from accel_opt.experiment.sweep.board import Board
from accel_opt.experiment.sweep.folder import SweepFolder
from accel_opt.experiment.sweep.plan import load_plan
from accel_opt.experiment.sweep.search_file import SearchFile
from tests.experiment.test_sweep_groups import FOLDER, sweep, workplace  # noqa: F401

pytestmark = pytest.mark.graphless

SEARCH = """
base: ppo_cartpole
set: {total_steps: 400, eval.every_steps: 100}
seeds: 2
search:
  budget: 40
  fresh_seeds: 3
  baseline: true
  keys:
    optimizer.learning_rate: {log_uniform: [1e-6, 1]}
    agent.gamma: {uniform: [0, 1]}
    network.hidden: {choice: [[8], [16, 16]]}
"""


def distance(config):
    """From the best setting."""
    return abs(math.log10(config.optimizer.learning_rate) + 4) + 4 * abs(config.agent.gamma - 0.3)


class Killed(Exception):
    pass


def search(text=SEARCH, out="out", calls=math.inf):
    """Also returns the rounds that were trained. The search's own seeds are lucky, and high rates diverge."""
    Path("sweep.yaml").write_text(text)
    folder, rounds = SweepFolder(Path(out)), []
    searching = Search(load_plan("sweep.yaml"), folder)

    def run(trials, pause_at):
        for trial in trials:
            own, config = folder.trial(trial.id), trial.config
            (own.path / "config.yaml").write_bytes(own.config_file.read_bytes())
            for steps in range(100 * len(own.rows()) + 100, (pause_at or 400) + 1, 100):
                if len(rounds) == calls:
                    raise Killed
                if config.optimizer.learning_rate > 0.1:
                    own.write_summary({"status": "failed", "error": "NonFiniteError"})
                    break
                rounds.append(steps)
                own.log({"steps": steps, "eval_return_mean": steps / 100 - distance(config) + 10 * (config.seed < 2)})
            else:
                own.write_summary(own.rows()[-1] | {"status": "interrupted" if pause_at else "done"})
            board.update(trial, own.status())

    with folder.claimed(searching.plan):
        board = Board(searching.plan, folder, Console(file=io.StringIO()))
        return searching.run(board, run), searching.file, rounds


def test_it_closes_in_on_the_best_prunes_and_reports_the_score_of_fresh_seeds():
    finished, file, rounds = search()
    assert finished and len(file.candidates) == 40 and file == SearchFile.read(Path("out"))
    distances = [distance(load_plan("sweep.yaml").trial(each.values).config) for each in file.candidates]
    assert np.median(distances[-16:]) < np.median(distances[:8]) / 1.5
    best = load_config("out/best.yaml")
    assert distance(best) == min(distances) < 0.5 and best.total_steps == 400
    assert file.best().score == pytest.approx(14 - distance(best)) and file.result.seeds == [2, 3, 4]
    assert file.result.score.iqm == pytest.approx(4 - distance(best))
    assert file.result.baseline.iqm == pytest.approx(4 - distance(load_config("ppo_cartpole")))

    for each in file.having("pruned"):  # By the median of those that had ended before its group began.
        earlier = [other.progress[100] for other in file.having("done") if other.number < each.number // 8 * 8]
        assert each.progress[100] < np.median(earlier)
    done, pruned, failed = (len(file.having(state)) for state in ("done", "pruned", "failed"))
    assert pruned > 3 and failed and done + pruned + failed == 40
    assert len(rounds) == 2 * (4 * done + pruned) + 2 * 3 * 4

    report = write_report(Path("out"))
    assert sum(run.state == "pruned" for run in report.study.runs) == 2 * pruned
    with Path("out/table.csv").open() as table:
        rows = [
            (row["label"], float(row["CartPole-v1 iqm"]), row["CartPole-v1 seeds"])
            for row in list(csv.DictReader(table))[:2]
        ]
    assert rows == [
        ("best, on fresh seeds", pytest.approx(file.result.score.iqm), "3"),
        ("base, on fresh seeds", pytest.approx(file.result.baseline.iqm), "3"),
    ]
    assert str(file.result.score) in report.page.read_text() and Path("out/search.png").exists()


def test_kills_change_nothing_and_a_larger_budget_goes_on():
    text = SEARCH.replace("budget: 40", "budget: 12\n  at_once: 4")
    _, whole, rounds = search(text, "whole")
    for kills in range(100):  # noqa: B007
        with contextlib.suppress(Killed):
            _, file, _ = search(text, calls=11)
            break
    assert file == whole and kills == (len(rounds) - 1) // 11 > 5
    assert search(text)[2] == []
    _, longer, _ = search(text.replace("budget: 12", "budget: 16"))
    assert longer.candidates[:12] == whole.candidates and len(longer.candidates) == 16
    with pytest.raises(ConfigError, match="another base, set, keys"):
        search(text.replace("[0, 1]", "[0, 0.5]"))


def test_it_can_minimize_and_passes_over_values_that_do_not_fit_together():
    keys = "agent.minibatch_size: {choice: [32, 256]}\n    agent.rollout_steps: {integer: [4, 40]}"
    text = SEARCH.replace("budget: 40", "budget: 12\n  goal: min\n  prune_at: []")
    _, file, _ = search(text.replace("network.hidden: {choice: [[8], [16, 16]]}", keys))
    assert "minibatch_size exceeds" in file.having("invalid")[0].error and not file.having("pruned")
    assert file.result.values == min(file.having("done"), key=lambda each: each.score).values


def test_a_first_group_that_fails_whole_stops_it_and_its_ranges_can_then_be_changed():
    text = SEARCH.replace("budget: 40", "budget: 9")
    finished, _, _ = search(text.replace("[1e-6, 1]", "[0.2, 1]"))
    assert not finished and len(json.loads(Path("out/sweep.json").read_text())["trials"]) == 16
    assert search(text)[0]


def test_a_group_that_fails_again_is_passed_over():
    text = SEARCH.replace("budget: 40", "budget: 9").replace("[1e-6, 1]", "[0.2, 1]")
    assert [len(search(text)[1].candidates) for _ in range(2)] == [8, 9]


def test_a_finished_trial_without_evaluations_does_not_hold_it_up():
    text = SEARCH.replace("budget: 40", "budget: 16")
    _, first, _ = search(text)
    Path("out/search.json").unlink()
    trial = load_plan("sweep.yaml").trial(first.having("done")[-1].values | {"seed": 0})
    FOLDER.trial(trial.id).rewind(0)
    assert first.having("done")[-1].number >= 8 and search(text)[0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[0, 1]", "[0, 1.5]", r"agent.gamma is 1.5.*\n.*search.keys.agent.gamma reaches 1.5"),
        ("[0, 1]", "[1, 0]", "low below high"),
        ("[1e-6, 1]", "[0, 1]", "greater than 0"),
        ("agent.gamma", "agent.gama", "Did you mean 'agent.gamma'"),
        ("agent.gamma: {uniform: [0, 1]}", "agent.epochs: {uniform: [1, 9]}", "agent.epochs is 4.05"),
        ("[16, 16]", "[0]", "network.hidden"),
        ("budget", "budgett", "Did you mean 'search.budget'"),
        ("budget: 40", "budget: 9000", "Lower search.budget"),
        ("budget: 40", "budget: 4\n  objective: entropi", "never logged.*Did you mean 'entropy'"),
        ("eval.every_steps: 100", "eval.episodes: 0", "never logged while eval.episodes is 0"),
        ("agent.gamma: {uniform", "eval.episodes: {integer", "changes what a score means"),
        ("seeds: 2", "grid: {env.count: [4, 8]}", "grid cannot vary beside it"),
        ("seeds: 2", "vectorize: true", r"network.hidden is \[64,64\] in one"),
    ],
)
def test_what_is_wrong_shows_before_any_trial(old, new, message):
    with pytest.raises(ConfigError, match=message):
        search(SEARCH.replace(old, new))
    assert not Path("out").exists()


def test_a_functions_objective_that_is_never_logged_costs_one_trial():
    Path("mine.py").write_text("def f(settings, folder, log):\n    log({'loss': settings['x']})")
    Path("sweep.yaml").write_text("function: mine:f\nsearch: {budget: 9, objective: los, keys: {x: {uniform: [0, 1]}}}")
    result = sweep()
    assert result.exit_code == 1 and "which the first trial never logged. It has loss" in result.output
    assert len(list(Path("out").glob("trials/*/output.log"))) == 1


def test_real_trials_pause_for_pruning_and_end_as_if_they_had_not():
    Path("sweep.yaml").write_text("""
        base: a2c_cartpole
        set: {total_steps: 4000, device: cpu, network.hidden: [], eval: {every_steps: 1000, episodes: 3}}
        search: {budget: 12, at_once: 4, fresh_seeds: 2, keys: {optimizer.learning_rate: {log_uniform: [1e-4, 0.1]}}}
    """)
    result, file = sweep(), SearchFile.read(Path("out"))
    assert result.exit_code == 0 and f"on 2 fresh seeds: {file.result.score}" in result.output
    plan, steps = load_plan("sweep.yaml"), {"done": {4000}, "pruned": {1000, 2000}}
    for each in file.candidates:
        folder = FOLDER.trial(plan.trial(each.values).id)
        assert folder.status().state == each.state and folder.summary()["steps"] in steps[each.state]
        assert [row["steps"] for row in folder.rows()] == list(range(1000, folder.summary()["steps"] + 1, 1000))
    assert file.having("pruned")
