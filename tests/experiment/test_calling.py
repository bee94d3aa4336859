"""``ao.train`` in one process. test_calling_ranks.py has it under mpirun."""

import contextlib
import json
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from click.testing import CliRunner

import accel_opt as ao
from accel_opt.cli import main
from accel_opt.experiment import python_values, yaml_reader
from accel_opt.experiment.loading import load_config
from accel_opt.experiment.run_folder import RunFolder
from tests import envs
from tests.experiment.small_runs import A2C, outcome, train

pytestmark = pytest.mark.graphless


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """By the command."""
    folder = tmp_path_factory.mktemp("whole")
    (folder / "a2c.yaml").write_text(yaml_reader.dump(A2C))
    assert CliRunner().invoke(main, ["train", str(folder / "a2c.yaml"), "--out", str(folder / "run")]).exit_code == 0
    return outcome(folder / "run")


def the_process():
    return {
        "handlers": [signal.getsignal(number) for number in signal.Signals],
        "jax": dict(jax.config.values),
        "variables": dict(os.environ),
        "path": list(sys.path),
        "cores": os.sched_getaffinity(0),
        "threads": set(threading.enumerate()),
        "descriptors": {path.name for path in Path("/proc/self/fd").iterdir()},
        "numpy": np.random.get_state()[1].tolist(),
    }


def test_it_runs_what_the_command_runs_and_leaves_the_process_as_it_was(whole, tmp_path, monkeypatch, caplog):
    def wandering(row):
        seen.append(row)
        os.chdir(elsewhere)

    monkeypatch.chdir(tmp_path)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    cache = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)  # Other tests' runs have left theirs.
    try:
        before, seen = the_process(), []
        summary = ao.train(A2C, {"device": "cpu"}, callback=wandering)
        assert not list(elsewhere.iterdir())
        os.chdir(tmp_path)
        with pytest.raises(OSError, match="the simulator broke"):
            train("broken", {"env.id": envs.Counter, "env.kwargs.fail_at": 2, "strategy": "async"})
        assert the_process() == before
    finally:
        jax.config.update("jax_compilation_cache_dir", cache)
    folder = Path(summary["folder"])
    assert folder.parent == tmp_path / "runs" and outcome(folder) == whole and seen == RunFolder(folder).rows()
    assert "finished" not in caplog.text
    assert summary == json.loads((folder / "summary.json").read_text()) == ao.train(A2C, callback=pytest.fail)
    assert f"{folder} holds this run, finished, so nothing is trained" in caplog.text


def test_a_callback_its_exception_and_signals_each_save_the_run_at_that_row(whole, tmp_path):
    def stands():
        summary = RunFolder(tmp_path).summary()
        assert RunFolder(tmp_path).checkpoints.latest().steps == summary["steps"]
        return summary["status"], summary["steps"]

    def full_disk(row):
        raise OSError("no room for my plot")

    assert train(tmp_path, callback=lambda row: np.False_)["status"] == "interrupted"
    assert stands() == ("interrupted", 200)
    with pytest.raises(OSError, match="my plot"):
        train(tmp_path, callback=full_disk)
    assert stands() == ("failed", 400)
    with pytest.raises(KeyboardInterrupt, match="SIGINT. The run in .* is saved at step 600"):
        train(tmp_path, callback=lambda row: signal.raise_signal(signal.SIGINT))
    assert stands() == ("interrupted", 600)
    heard = []
    before = signal.signal(signal.SIGTERM, lambda *_: heard.append(stands()))
    try:
        train(tmp_path, callback=lambda row: signal.raise_signal(signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert heard == [("interrupted", 800)]
    train(tmp_path)
    assert outcome(tmp_path) == whole


class Stuck(envs.Counter):
    def __init__(self, nap):
        super().__init__()
        self._nap = nap

    def step(self, action):
        for _ in range(round(60 / self._nap)):
            with contextlib.suppress(Exception):
                time.sleep(self._nap)


def test_an_environment_that_hangs_raises_and_the_process_goes_on(tmp_path, monkeypatch):
    def hang(name, nap):
        with pytest.raises(TimeoutError, match="Stuck has not returned from a call in 0.2 s"):
            train(tmp_path / name, {"env.id": Stuck, "env.kwargs.nap": nap})
        summary = RunFolder(tmp_path / name).summary()
        assert summary["status"] == "failed" and summary["seconds"] < 50 and not RunFolder(tmp_path / name).is_running()

    monkeypatch.setenv("ACCEL_OPT_TIMEOUT", "0.2")
    hang("in a system call", 60)
    with ThreadPoolExecutor() as pool:
        pool.submit(hang, "off the main thread", 0.01).result()


def test_runs_in_two_threads_go_on_side_by_side_and_end_as_they_would_alone(tmp_path):
    """Dice draws from the process's global generators."""
    dice, meeting = {"env.id": "tests.envs:Dice", "total_steps": 400}, threading.Barrier(2, timeout=60)
    train(tmp_path / "alone", dice)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: train(tmp_path / name, dice, lambda row: meeting.wait()), "ab"))
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b") == outcome(tmp_path / "alone")


def test_own_code_may_be_in_the_notebook_or_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys.modules["__main__"], "Mine", envs.Counter, raising=False)
    Path("just_written.py").write_text(
        "import gymnasium\ndef doubled(env): return gymnasium.wrappers.TransformReward(env, lambda r: 2 * r)"
    )
    own = {"env.id": "__main__:Mine", "env.wrappers": [{"name": "just_written:doubled"}], "total_steps": 40}
    assert train("run", own)["eval_return_mean"] == 6
    with pytest.raises(ao.ConfigError, match="env.id is __main__:Mine, .* Move it into a module"):
        train("other", own | {"env.workers": 1})
    with pytest.raises(ao.ConfigError, match="the program that is running has no 'Gone'. Define it here too"):
        train("third", own | {"env.id": "__main__:Gone"})


def test_python_values_mean_what_their_text_means_to_the_command():
    values = {
        "total_steps": 1e5,
        "seed": np.int64(3),
        "optimizer.learning_rate": np.float32(3e-4),
        "optimizer.update_method": optax.adamw,
        "network": {"hidden": (np.uint8(8), 4), "shared": np.True_},
        "env.id": envs.Counter,
        "env.kwargs": {"map": Path("a b/c"), "word": "no", "grid": np.eye(2), "text": "1e3 =\u2028", "none": None},
    }
    words = ["total_steps=100000", "seed=3", "optimizer.learning_rate=3e-4", "network={hidden: [8, 4], shared: true}"]
    words += ["env.id=tests.envs:Counter", "optimizer.update_method=optax:adamw"]
    words += ['env.kwargs={map: a b/c, word: "no", grid: [[1.0, 0.0], [0.0, 1.0]], text: "1e3 =\\L", none: null}']
    expected = load_config("ppo_cartpole", words)
    assert python_values.read("ppo_cartpole", values) == (expected, "ppo_cartpole")
    assert python_values.read({"extends": "ppo_cartpole"}, values)[0].fingerprint() == expected.fingerprint()
    assert python_values.read({"extends": "ppo_cartpole"} | values, None)[0].env == expected.env


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"config": 3}, "config must be a name, a path or a dict, not 3"),
        ({"config": "ppo_cartpol"}, "ppo_cartpole"),
        ({"config": {"extends": "ppo_cartpole", "agnet": {}}}, "The config: .*'agnet'"),
        ({"overrides": ["seed=1"]}, "overrides must be a dict"),
        ({"overrides": {"optimizer.learning_rat": 1}}, "The override .*optimizer.learning_rate"),
        ({"overrides": {"env.kwargs.x": np.array([0, np.nan])}}, "env.kwargs.x.1 must be a finite number"),
        ({"overrides": {"env.kwargs.x": {1: 2}}}, "env.kwargs.x has the key 1"),
        ({"overrides": {"env.kwargs.x": {1}}}, "env.kwargs.x is .1., which the run's config.yaml could not hold"),
        ({"overrides": {"env.id": lambda: None}}, "env.id is <lambda>, which cannot be found by its name"),
        ({"overrides": {"eval": {"episodes": 0, "every_steps": 1}}}, "every_steps has nothing to play"),
        ({"overrides": {"env.id": "Nothing-v0"}}, "Nothing-v0"),
        ({"callback": 1}, "callback must be a function"),
    ],
)
def test_a_mistake_is_an_error_that_names_it_and_leaves_no_folder(arguments, message, tmp_path):
    with pytest.raises(ao.ConfigError, match=message):
        ao.train(**{"config": "ppo_cartpole"} | arguments, out=tmp_path / "run")
    assert not list(tmp_path.iterdir())
