"""Environments, wrappers and rules that a config names as module:name."""

import sys

import gymnasium as gym
import pytest

import accel_opt as ao
from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.loading import load_config
from accel_opt.experiment.serving import ServedRun
from accel_opt.experiment.sweep import preflight
from accel_opt.graph import lib
from accel_opt.rl.envs.making import make_env
from accel_opt.rl.settings import EnvSettings

pytestmark = pytest.mark.graphless

MINE = """
import gymnasium as gym

class CartPole(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(3)

def Step(grads, params, learning_rate): ...

gym.register("Mine-v0", entry_point=CartPole, max_episode_steps=7)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MINE)
    (tmp_path / "json.py").write_text("def step(): ...")
    (tmp_path / "broken.py").write_text("import a_missing_dependency")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    yield
    sys.modules.pop("mine", None)
    gym.registry.pop("Mine-v0", None)


def configured(*overrides):
    return load_config("dqn_cartpole", overrides)


def test_an_environment_is_a_registered_id_or_a_class():
    assert make_env(EnvSettings(id="mine:Mine-v0")).spec.max_episode_steps == 7
    env = make_env(EnvSettings(id="mine:CartPole", kwargs={"max_episode_steps": 9}))
    assert (type(env.unwrapped).__module__, env.spec.max_episode_steps) == ("mine", 9)


@pytest.mark.parametrize(
    ("written", "settled"),
    [
        ("CARTPOLE-V1", "CartPole-v1"),
        ("cartpole", "CartPole"),
        ("ale/spaceinvaders-v5", "ALE/SpaceInvaders-v5"),
        ("minatar/Nothing-v0", "MinAtar/Nothing-v0"),
        ("mine:cartpole-v1", "mine:cartpole-v1"),
    ],
)
def test_an_ids_letter_case_is_settled_when_it_is_read(written, settled):
    assert EnvSettings(id=written).id == settled


@pytest.mark.parametrize(
    ("env_id", "message"),
    [
        ("Mine-v0", "name its module: my_module:Mine-v0"),
        ("mine.py:Mine-v0", "not a file: from the working folder, mine:Mine-v0"),
        ("./envs/mine.py:Mine-v0", "envs.mine:Mine-v0"),
        (":Mine-v0", "must look like module:name"),
        ("mime:Mine-v0", "no module 'mime', installed or in the working folder"),
        ("mine:CartPale", "Known: CartPole, Step"),
        ("mine:Mind-v0", "Did you mean: `Mine`"),
        ("json:Thing-v0", "'json' hides json.py"),
        ("broken:Thing-v0", "No module named 'a_missing_dependency'"),
    ],
)
def test_a_mistake_in_an_environments_name_gets_its_mend(env_id, message):
    with pytest.raises(ValueError, match=message):
        make_env(EnvSettings(id=env_id))


def test_a_rule_keeps_its_case_and_its_arguments_and_is_imported_only_for_training():
    config = configured("optimizer.update_method=mine:Step", "optimizer.update_method_args={n: 2, kind: soft}")
    preflight.check(config, 1, "sweep.yaml")
    assert "mine" not in sys.modules
    assert repr(config.optimizer.update_method_args) == "{'n': 2, 'kind': 'soft'}"
    assert config.optimizer.rule() is sys.modules["mine"].Step
    built_in = configured("optimizer.update_method=ADAM", "optimizer.update_method_args.beta1='0.5'").optimizer
    assert (built_in.rule(), built_in.update_method_args) == ("adam", {"beta1": 0.5})
    with pytest.raises(ConfigError, match="optimizer.update_method_args.beta1 is '0,5': a comma"):
        configured("optimizer.update_method_args.beta1=0,5")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine:Stop", "optimizer.update_method.*Known: CartPole, Step"),
        ("mime:step", "no module 'mime'"),
        ("json.rules:step", "no module 'json.rules'.*'json' hides json.py"),
        ("json:step", "'json' hides json.py in the working folder: rename yours"),
    ],
)
def test_a_mistake_in_a_rules_name_gets_its_mend(name, message):
    with pytest.raises(ValueError, match=message):
        configured(f"optimizer.update_method={name}").optimizer.rule()


def test_arguments_that_a_rule_does_not_take_are_named():
    w = lib.shared(1.0)
    optimizer = ao.A2cOptimizer(1, update_method=lambda grads, params, rate: {}, update_method_args={"epsilon": 1})
    with pytest.raises(ValueError, match="'epsilon'.*set update_method_args"):
        optimizer.initialize([], w**2, None, [w])


@pytest.mark.parametrize("override", ["optimizer.update_method=mime:step", "env.wrappers=[{name: 'mime:Wrap'}]"])
def test_a_sweep_looks_for_every_module_before_it_starts(override):
    with pytest.raises(ConfigError, match=f"{override.partition('=')[0]} names .* no module 'mime'"):
        preflight.check(configured(override), 1, "sweep.yaml")


def test_async_refuses_a_rule_of_ones_own(tmp_path):
    with pytest.raises(ConfigError, match="which async cannot run"):
        configured("optimizer.update_method=mine:Step", "strategy=async")
    with pytest.raises(ConfigError, match="A server cannot run a rule of your own"):
        ServedRun(configured("optimizer.update_method=mine:Step"), "run", tmp_path / "run", "tcp://127.0.0.1:0", None)
