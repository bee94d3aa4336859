"""Sweeps of real trials. Their environment keeps its own account of the steps that were taken."""

import contextlib
import csv
import json
import os
import signal
import threading
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from accel_opt.cli import main
from tests import ranks

pytestmark = pytest.mark.graphless

# Every step adds a line with the process's id to a ledger. Past the mark in the file `slow`, steps drag, so that
# the trial is certain to be under way when a signal comes. Episodes last one step, so resuming replays none.
ENV = """
import os, pathlib, time
import gymnasium as gym, numpy as np

class Ledger(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, name, text=""):
        self.ledger, self.slow = pathlib.Path(f"{name}.ledger"), pathlib.Path(f"{name}.slow")
        pathlib.Path("text").write_text(text)

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        with self.ledger.open("a") as file:
            file.write(f"{os.getpid():9}\\n")
        if self.slow.exists() and self.ledger.stat().st_size // 10 > int(self.slow.read_text()):
            time.sleep(0.1)
        return np.ones(1, np.float32), float(action), True, False, {}

gym.register("Ledger-v0", Ledger, disable_env_checker=True)
"""
STEPS = 2000
TEXT = "$(touch pwned); `touch pwned` 'a' \"b\" \\ * \n# é: {x}"
SWEEP = f"""
base: a2c_cartpole
set:
  total_steps: {STEPS}
  device: cpu
  env: {{id: "ledger:Ledger-v0", count: 2, kwargs: {{text: {json.dumps(TEXT)}}}}}
  network.hidden: []
  eval.episodes: 0
  log.every_steps: 100
  checkpoint.every_steps: 500
cores_per_rank: 4096  # All that there are, so one trial runs at a time.
"""
COMMAND = ["sweep", "sweep.yaml"]
# The sweep as a process of its own, which fails if it has started MPI or JAX by the time that it starts a trial.
GUARDED = """
import sys
from accel_opt.cli import main

def check(event, arguments):
    if event == "subprocess.Popen" and "train" in arguments[1]:
        import jax
        assert "mpi4py.MPI" not in sys.modules and not jax._src.xla_bridge.backends_are_initialized()
        print("checked", flush=True)

sys.addaudithook(check)
main()
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ranks.environment()["PYTHONPATH"])
    Path("ledger.py").write_text(ENV)


def ledger(name):
    file = Path(f"{name}.ledger")
    return list(map(int, file.read_text().split())) if file.exists() else []


def wait_until(condition, given_up=lambda: False):
    deadline = time.monotonic() + 200
    while not condition():
        assert not given_up() and time.monotonic() < deadline
        time.sleep(0.05)


def alive(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def sweep_until(name, mark, action):
    """Run the sweep in this process, and act once the trial is past the mark."""
    Path(f"{name}.slow").write_text(str(mark))
    over = threading.Event()

    def watch():
        wait_until(lambda: over.is_set() or len(ledger(name)) > mark)
        if not over.is_set():
            action()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        return CliRunner().invoke(main, COMMAND, catch_exceptions=False)
    finally:
        over.set()
        watcher.join()
        Path(f"{name}.slow").unlink()


def summaries():
    return [json.loads(file.read_text()) for file in Path("runs/sweep/trials").glob("*/summary.json")]


def test_a_sweep_killed_halfway_finishes_with_each_trial_run_once():
    Path("sweep.yaml").write_text(SWEEP + "grid: {env.kwargs.name: [a, b, c]}")

    Path("b.slow").write_text("700")
    with ranks.started(None, "-c", GUARDED, *COMMAND) as sweep:
        wait_until(lambda: len(ledger("b")) > 700, given_up=lambda: sweep.poll() is not None)
        second = CliRunner().invoke(main, COMMAND)
        os.killpg(sweep.pid, signal.SIGKILL)
        assert sweep.communicate()[0].count("checked") == 2
    assert second.exit_code == 1 and "already running" in second.output
    wait_until(lambda: not alive(ledger("b")[0]))
    assert len(ledger("a")) == STEPS and len(ledger("b")) < STEPS and not ledger("c")

    result = sweep_until("b", 1300, lambda: os.kill(os.getpid(), signal.SIGTERM))
    assert result.exit_code == 130 and "1 done, 1 pending, 1 interrupted" in result.output
    assert not alive(ledger("b")[-1]) and len(ledger("b")) < STEPS and not ledger("c")

    # A trial that gets no notice, as when the machine is lost, repeats only the steps since its last checkpoint.
    result = sweep_until("c", 700, lambda: os.kill(ledger("c")[0], signal.SIGKILL))
    assert result.exit_code == 1 and "Ended by signal 9" in result.output and "2 done, 1 failed" in result.output
    lost = len(ledger("c")) - 500

    for _ in range(2):  # The second has nothing to do.
        result = CliRunner().invoke(main, COMMAND)
        assert result.exit_code == 0 and "3 trials: 3 done" in result.output, result.output
        assert [len(ledger(name)) for name in "abc"] == [STEPS, STEPS, STEPS + lost]
        assert [len(set(ledger(name))) for name in "abc"] == [1, 3, 2]
    assert sum(file.read_text().count("== ") for file in Path("runs/sweep").rglob("output.log")) == 6

    # The three differ in name alone, so those that were stopped must end exactly as the first does.
    assert len(summaries()) == 3 and len({summary["params_sha256"] for summary in summaries()}) == 1
    for file in Path("runs/sweep").rglob("metrics.jsonl"):
        assert [json.loads(line)["steps"] for line in file.read_text().splitlines()] == list(range(100, STEPS + 1, 100))
    assert Path("text").read_text() == TEXT and not Path("pwned").exists()
    with Path("runs/sweep/ranking.csv").open() as file:
        assert [(row["label"], row["seeds"]) for row in csv.DictReader(file)] == [
            (f"env.kwargs.name={name}", "1") for name in "abc"
        ]


def test_ctrl_c_saves_a_trial_of_two_ranks_and_the_same_command_finishes_it():
    Path("sweep.yaml").write_text(SWEEP + "grid: {env.kwargs.name: [a]}\nranks: 2")
    result = sweep_until("a", 700, lambda: os.kill(os.getpid(), signal.SIGINT))
    assert result.exit_code == 130, result.output
    [summary] = summaries()
    assert (summary["status"], summary["steps"], summary["ranks"]) == ("interrupted", len(ledger("a")), 2)
    assert not any(map(alive, set(ledger("a"))))

    result = CliRunner().invoke(main, COMMAND)
    assert result.exit_code == 0, result.output
    assert (len(ledger("a")), len(set(ledger("a")))) == (STEPS, 4)
