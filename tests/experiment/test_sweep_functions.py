"""Sweeps of a user's own function."""

import csv
import os
import signal
import threading
from pathlib import Path

import pytest

from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.sweep.plan import load_plan
from tests.experiment.test_sweep_groups import FOLDER, sweep, workplace  # noqa: F401
from tests.experiment.test_sweep_runs import wait_until

pytestmark = pytest.mark.graphless

SCRIPT = """
import os, sys, time
import numpy as np
import accel_opt as ao

def fit(settings, folder, log):
    assert settings.keys() == {"Model", "lr", "seed"} and settings["Model"] == {"Width": 3}
    world = ao.world()
    for step in (10, 20):
        log({"steps": step, "loss": np.float32(settings["lr"] / step), "rank": world.rank})
        if settings["lr"] == 7 and world.rank == world.size - 1:
            raise ZeroDivisionError("its own fault")
    (folder / f"rank{world.rank}").touch()
    return {"error": settings["lr"] + settings["seed"], "ranks seen": len(world.gather(0))}

def resumable(settings, folder, log):
    saved = folder / "saved"
    try:
        for step in range(int(saved.read_text()) + 1 if saved.exists() else 1, 6):
            log({"steps": step, "pid": os.getpid()})
            while step == 3 and not saved.exists():
                (folder / "waiting").touch()
                time.sleep(0.05)
    except KeyboardInterrupt:
        saved.write_text("2")
    sys.exit(0)
"""


@pytest.fixture(autouse=True)
def script(workplace):  # noqa: F811
    Path("mine.py").write_text(SCRIPT)


def write(text, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("sweep.yaml").write_text(text)
    return [FOLDER.trial(trial.id) for trial in load_plan("sweep.yaml").trials]


def test_it_gets_settings_a_folder_and_a_log_on_each_rank_and_the_report_ranks_it(monkeypatch):
    text = "function: mine:fit\nset: {Model: {Width: 3}}\ngrid: {lr: [2, 1e0, 7]}\nseeds: [4]\nranks: 2\n"
    two, _, seven = write(text + "report: {score: error, goal: min}", monkeypatch)
    result = sweep()
    assert result.exit_code == 1 and "2 done, 1 failed" in result.output
    assert seven.status().state == "failed" and "ZeroDivisionError: its own fault" in seven.status().note
    assert [(row["steps"], row["loss"], row["rank"]) for row in two.rows()] == [
        (10, pytest.approx(0.2), 0),
        (20, pytest.approx(0.1), 0),
    ]
    assert two.summary()["figures"]["ranks seen"] == 2 and (two.path / "rank1").exists()
    with Path("out/ranking.csv").open() as file:
        ranked = [(row["label"], row["iqm"]) for row in csv.DictReader(file)]
    assert ranked == [("lr=1.0", "5.0"), ("lr=2", "6.0"), ("lr=7", "")]


def test_ctrl_c_lets_it_save_and_its_log_goes_back_with_it(monkeypatch):
    [trial] = write("function: mine:resumable", monkeypatch)

    def press():
        wait_until((trial.path / "waiting").exists)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press, daemon=True).start()
    assert sweep().exit_code == 130 and (trial.status().state, trial.status().steps) == ("interrupted", 3)
    assert sweep().exit_code == 0 and sweep().exit_code == 0
    pids = [row["pid"] for row in trial.rows()]
    assert [row["steps"] for row in trial.rows()] == [1, 2, 3, 4, 5] and [pids.count(pid) for pid in pids[1:3]] == [
        2,
        3,
    ]


def test_a_misspelled_function_fails_with_the_names_that_there_are(monkeypatch):
    write("function: mine:fitt", monkeypatch)
    assert "Did you mean 'fit'" in sweep().output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("function: nowhere:fit", "there is no module 'nowhere'"),
        ("function: mine.py:fit", "a module goes before the colon"),
        ("function: fit", "must look like module:name"),
        ("function: mine:fit\nbase: ppo_cartpole", "not both"),
        ("function: mine:fit\ngrid: {norm: [no]}", "could be a switch or a word"),
        ("function: mine:fit\nset: {a: 1}\ngrid: {a.b: [1]}", "looks inside 'a'"),
        ("function: mine:fit\ngrid: {seed: [-1]}", "seed is -1"),
        ("function: mine:fit\nseeds: 2\nvectorize: true", "function names code of your own"),
    ],
)
def test_what_is_wrong_shows_before_any_trial(text, message, monkeypatch):
    with pytest.raises(ConfigError, match=message):
        write(text, monkeypatch)
