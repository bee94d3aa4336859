"""Trials on one program, in this process. What each must equal is a run by itself, with a program of its own."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import accel_opt as ao
from accel_opt.experiment import yaml_reader
from accel_opt.experiment.loading import validate
from accel_opt.experiment.sharing import program_of
from accel_opt.experiment.sweep.folder import TrialFolder
from accel_opt.experiment.sweep.together import Together
from accel_opt.graph import cpu
from accel_opt.rl import memory
from accel_opt.rl.drivers.lockstep import Lockstep
from tests.rl.own_parts import Sarsa

pytestmark = pytest.mark.graphless

# For each agent: what stays fixed, and two values for every variable key.
OPTIMIZER = {"learning_rate": (0.01, 0.003), "schedule": ("constant", "linear"), "grad_norm_clip": (0.5, 0.01)}
POLICY = {"gamma": (0.99, 0.8), "gae_lambda": (1, 0.5), "value_coef": (0.5, 2), "entropy_coef": (0, 0.3)}
POLICY["initial_log_std"] = 0, -1
EPSILON = {"gamma": (0.99, 0.8), "epsilon_start": (1, 0.7), "epsilon_end": (0.05, 0.3), "epsilon_steps": (1000, 99)}
REPLAY = {"gamma": (0.99, 0.8), "learning_starts": (16, 60), "priority_beta": (0.4, 0.9)}
TWINS = REPLAY | {"tau": (0.005, 0.3), "critic_learning_rate": (0.01, 0.02)}
BURSTS = {"batch_size": 8, "train_every": 8, "prioritized": True}
PPO = {"clip": (0.2, 0.01), "clip_schedule": ("constant", "cosine"), "target_kl": (1, 1e-7), "desired_kl": (1, 1e-6)}
AGENTS = {
    "ppo": ({"rollout_steps": 8, "minibatch_size": 16, "normalize_values": True}, POLICY | PPO),
    "acktr": ({"rollout_steps": 8, "kfac": {"cold_iter": 2}}, POLICY),
    "impala": ({"rollout_steps": 8, "minibatches": 2}, POLICY | {"rho_clip": (1, 0.7), "trace_clip": (1, 0.4)}),
    "pqn": ({"rollout_steps": 8, "minibatch_size": 16}, EPSILON | {"q_lambda": (0.65, 0.2)}),
    "dqn": (BURSTS | {"n_step": 2}, REPLAY | EPSILON | {"target_period": (1000, 24)}),
    "sac": (BURSTS, TWINS | {"temperature": (1, 0.2), "target_entropy": (-1, -30)}),
    "td3": (BURSTS, TWINS | {"exploration_noise": (0.1, 1), "target_noise": (0.2, 2), "target_noise_clip": (0.5, 1)}),
}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def configure(name, which, seed, **changes):
    fixed, variable = AGENTS[name]
    env = {"id": "CartPole-v1" if "qn" in name else "Pendulum-v1", "count": 4, "normalize_observations": True}
    return {
        "seed": seed,
        "total_steps": 192,
        "env": env | {"normalize_rewards": "rollout_steps" in fixed},
        "network": {"hidden": [8]},
        "agent": {"name": name} | fixed | {key: values[which] for key, values in variable.items()},
        "optimizer": {key: values[which] for key, values in OPTIMIZER.items()},
        "log": {"every_steps": 32},
        "eval": {"episodes": 2, "max_steps": 9, "every_steps": 96},
    } | changes


def written(configs, prefix=""):
    folders = [TrialFolder(Path(f"{prefix}{n}")) for n in range(len(configs))]
    for folder, config in zip(folders, configs, strict=True):
        folder.path.mkdir()
        folder.config_file.write_text(yaml_reader.dump(config))
    return folders


class Trainer:
    def __init__(self):
        self.signals, self.ends = [], {}
        self._together = Together(self.signals, lambda folder, status: self.ends.update({folder: status}), bool)

    def __call__(self, folders, *pause_at):
        self._together.train(folders, *pause_at)
        return [self.ends.pop(folder, None) for folder in folders]


def alone(config):
    return TrialFolder(Path(ao.train(config, out="alone")["folder"]))


def results(folder):
    """Its log and scores, and every array of its last checkpoint."""
    rows = [
        {key: value for key, value in row.items() if key != "seconds" and value is not None} for row in folder.rows()
    ]
    files = sorted(folder.checkpoints.paths()[-1].glob("*.safetensors"))
    arrays = {f"{file.stem}/{key}": x for file in files for key, x in safetensors.numpy.load_file(file).items()}
    return rows, folder.summary()["eval_returns"], arrays


def assert_close(ours, theirs):
    (rows, scores, arrays), (other_rows, other_scores, others) = ours, theirs
    assert rows == [pytest.approx(row, rel=2e-3, abs=1e-4) for row in other_rows]
    assert scores == pytest.approx(other_scores, rel=1e-3) and arrays.keys() == others.keys()
    for key, array in arrays.items():
        np.testing.assert_allclose(array, others[key], rtol=2e-3, atol=1e-4, err_msg=key)


@pytest.mark.parametrize("name", AGENTS)
def test_a_trial_takes_nothing_from_the_one_before_it(name):
    configs = [configure(name, 0, seed=0), configure(name, 1, seed=1)]
    first, second = (validate(config, "") for config in configs)
    assert AGENTS[name][1].keys() == first.agent.variable and OPTIMIZER.keys() == first.optimizer.variable
    assert program_of(first) == program_of(second)
    folders = written(configs)
    assert Trainer()(folders) == [0, 0]
    np.testing.assert_equal(results(folders[1]), results(alone(configs[1])))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """With the list of the number of lanes in each wave."""
    widths, turns = [], Lockstep.turns
    monkeypatch.setattr(cpu, "in_use", lambda: False)
    monkeypatch.setattr(Lockstep, "turns", lambda self, lanes: widths.append(len(lanes)) or turns(self, lanes))
    return widths


@pytest.mark.device
@pytest.mark.parametrize("name", ["ppo", "dqn", "td3"])
def test_side_by_side_a_trial_equals_a_lone_run_and_one_that_diverges_fails_alone(name, as_on_a_gpu):
    wild = configure(name, 0, seed=2)
    wild["optimizer"]["learning_rate"] = 1e38
    configs, train = [configure(name, 0, seed=0), wild, configure(name, 1, seed=1)], Trainer()
    folders = written(configs)
    assert train(folders) == [0, 1, 0] and as_on_a_gpu == [3]
    assert folders[1].status().state == "failed" and re.search("finite|NaN", folders[1].status().note)
    assert_close(results(folders[2]), results(alone(configs[2])))

    # Beside others, which are ahead of it, and with a pause.
    again = written([configure(name, 1, seed=5), configure(name, 0, seed=6), configs[2]], "again")
    assert train(again, 64) == [130] * 3
    again[2].checkpoints.keep_only([])
    again[2].write_summary({"status": "failed"})
    assert train(again, 128) == [130] * 3 and [folder.summary()["steps"] for folder in again] == [128] * 3
    assert train(again) == [0] * 3
    (np.testing.assert_equal if jax.default_backend() == "cpu" else assert_close)(
        results(again[2]), results(folders[2])
    )


def test_waves_fit_the_memory_and_a_signal_saves_those_under_way(as_on_a_gpu, monkeypatch):
    configs = [configure("pqn", 0, seed) for seed in range(5)]
    monkeypatch.setenv(memory.SHARE, "2.2e6")
    train, advance = Trainer(), Lockstep._advance

    def advance_and_signal(*arguments):
        advance(*arguments)
        train.signals.extend([15] * (len(as_on_a_gpu) == 2))

    monkeypatch.setattr(Lockstep, "_advance", advance_and_signal)
    folders = written(configs)
    assert train(folders) == [0, 0, 0, 130, 130] and as_on_a_gpu == [3, 2]
    for folder in folders[3:]:
        summary = json.loads((folder.path / "summary.json").read_text())
        assert 0 < summary["steps"] == folder.checkpoints.latest().steps < 192 and summary["time"]["compiled"] > 0


def test_a_devices_memory_limits_the_lanes(as_on_a_gpu, monkeypatch):
    counts, room_for = [], Lockstep.room_for

    def with_little(self, lane, wanted, budget):
        counts.extend(room_for(self, lane, 1000, budget) for budget in (1, 1e5, 4e5))
        return wanted

    monkeypatch.setattr(Lockstep, "room_for", with_little)
    Trainer()(written([configure("pqn", 0, seed, total_steps=32) for seed in range(2)]))
    assert counts[0] == 1 and 3 * counts[1] < counts[2] < 5 * (counts[1] + 1) < 1000


def test_a_trial_can_begin_from_another_run_and_one_that_cannot_share_is_left_untouched():
    source = alone(configure("ppo", 0, seed=7)).path.rename("source")
    configs = [configure("ppo", 0, seed=0), configure("ppo", 1, seed=1, init_from=str(source))]
    others = [configs[0] | {"network": {"hidden": [9]}}, configs[0] | {"env": {"id": "tests.envs:Recall-v0"}}]
    folders = written(configs + others)
    assert Trainer()(folders) == [0, 0, 76, 76]
    np.testing.assert_equal(results(folders[1]), results(alone(configs[1])))
    assert [file.name for folder in folders[2:] for file in folder.path.iterdir()] == ["trial.yaml"] * 2


class Drawn(Sarsa):
    """A number that follows from the seed is a constant of its program."""

    def explore(self, noise, plan):
        return noise * self.q.W.get_value()[0, 0]


def own(agent, seed, rate):
    optimizer = {"learning_rate": rate, "update_method": "optax:adam"}
    return configure("pqn", 0, seed, agent={"name": agent}, optimizer=optimizer, network={}, env={"id": "CartPole-v1"})


@pytest.mark.parametrize("side_by_side", [False, True])
def test_a_users_agent_and_rule_share_the_compiled_program(side_by_side, monkeypatch):
    monkeypatch.setattr(cpu, "in_use", lambda: not side_by_side)
    configs = [own("tests.rl.own_parts:Sarsa", seed, rate) for seed, rate in enumerate([0.1, 0.02])]
    folders = written(configs)
    assert Trainer()(folders) == [0, 0]
    (assert_close if side_by_side else np.testing.assert_equal)(results(folders[1]), results(alone(configs[1])))


def test_but_not_if_the_seed_is_part_of_it():
    assert Trainer()(written([own(f"{__name__}:Drawn", seed, 0.1) for seed in range(2)])) == [0, 76]
