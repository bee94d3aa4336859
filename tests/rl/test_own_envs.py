"""Gymnasium environments as people write them: what an agent gets of them, and what is refused."""

import contextlib
import dataclasses
import os
import random
import sys
import types
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from accel_opt.experiment.config import ConfigError, setting_up
from accel_opt.graph import compile_function
from accel_opt.rl.encoder import Encoder, input_variable
from accel_opt.rl.envs import make_envs
from accel_opt.rl.envs.adapting import adapt
from accel_opt.rl.envs.making import make_env
from accel_opt.rl.evaluation import evaluate
from accel_opt.rl.faults import DataError
from accel_opt.rl.group import Group
from accel_opt.rl.sampler import Sampler
from accel_opt.rl.settings import EnvSettings, NetworkSettings
from tests.rl.driving import make, train

graphless = pytest.mark.graphless
BYTES = Box(0, 255, (2,), np.uint8)


class Plain(gym.Env):
    """Its episodes last three steps. From the second on it gives ``seen`` and ``paid``."""

    observation_space, action_space = Box(-9, 9, (2,)), Discrete(2)
    seen, paid = None, 1.0

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.time += 1
        seen = self.observation_space.sample() if self.time == 1 or self.seen is None else self.seen
        return seen, 1.0 if self.time == 1 else self.paid, self.time == 3, False, {}


@pytest.fixture
def mine(monkeypatch):
    """Makes the settings of a Plain with some of its members replaced, and perhaps wrapped by its own function."""
    monkeypatch.setitem(sys.modules, "mine", module := types.ModuleType("mine"))

    def settings(options=None, wrap=lambda env: env, **members):
        module.make = lambda: wrap(type("Env", (Plain,), members)())
        return EnvSettings(id="mine:make", **options or {})

    return settings


def opened(settings, seeds=(1, 2)):
    return contextlib.closing(Sampler(make_envs(settings, seeds)))


def scores(settings, episodes=1):
    return evaluate(lambda n: lambda *_: 0, settings, 0, episodes, None, Group(None))


@graphless
@pytest.mark.parametrize(
    ("space", "seen", "message"),
    [
        (BYTES, np.float32([0.5, 1]), "with 0.5 at step 2, which its space of uint8 cannot hold"),
        (BYTES, np.array([1, 256]), "with 256 .*uint8"),
        (BYTES, np.float32([1, np.nan]), "with nan at step 2, which is not a finite"),
        (Box(0, 1, (2,)), np.zeros(1, np.float32), r"of shape \(1,\) .*does not fit its space's \(2,\)"),
        (Box(0, 1, (2,)), {"a": 1}, "does not consist of numbers"),
        (Dict(a=Box(0, 1, (2, 3))), {"a": np.zeros((3, 2))}, r"\['a'\] of shape \(3, 2\)"),
        (Dict(a=Box(0, 9, (1,), np.int64)), {"a": [1.5]}, r"\['a'\] with 1.5 .*int64"),
        (Dict(a=BYTES), {"b": 0}, r"no dict with its space's keys \['a'\]"),
        (Tuple([Discrete(2), Discrete(3)]), (0, -1), r"\[1\] with -1 .*Discrete\(3\)"),
        (MultiDiscrete([2, 2]), [0, 2], "with 2 .*MultiDiscrete"),
    ],
)
def test_an_observation_that_a_cast_would_change_is_named(mine, space, seen, message):
    with pytest.raises(DataError, match=f"environment 0 of mine:make gave an observation.*{message}"):
        scores(mine(observation_space=space, seen=seen))


@graphless
@pytest.mark.parametrize(
    ("space", "seen", "expected"),
    [(BYTES, [3.0, 255.0], [3, 255]), (Box(0, 9, (1,), np.int64), 0.5, [0.5]), (Discrete(2), np.ones(1), [0, 1])],
)
def test_what_loses_nothing_is_taken_in_any_type(mine, space, seen, expected):
    with opened(mine(observation_space=space, seen=seen, paid=np.full((1, 1), 4))) as sampler:
        rollout = sampler.collect(lambda *_: 0, 2)
    assert rollout.observations[2].tolist() == [expected] * 2 and rollout.rewards[1].tolist() == [4, 4]


@graphless
@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"paid": np.ones(2)}, r"a reward of shape \(2,\) at step 2"),
        ({"paid": None}, "the reward None"),
        ({"step": lambda self, action: (np.zeros(2), 1, True, {})}, "old Gym: its step returns 4 values"),
        ({"reset": lambda self, **_: np.zeros(2)}, "old Gym: its reset returns no info"),
        ({"reset": lambda self: np.zeros(2)}, "old Gym: its reset does not take"),
        ({"action_space": 2}, "its action_space must be one of gymnasium.spaces"),
        ({"wrap": gym.wrappers.NormalizeObservation}, "NormalizeObservation keeps.*env.normalize_observations"),
        ({"wrap": gym.wrappers.NormalizeReward}, "NormalizeReward keeps.*env.normalize_rewards"),
    ],
)
def test_another_interface_is_refused_by_name(mine, members, message):
    limited = {"wrappers": [{"name": "TimeLimit", "kwargs": {"max_episode_steps": 9}}]}
    with pytest.raises((DataError, ValueError), match=message):
        scores(mine(limited, **members))


@graphless
def test_a_worker_names_the_environment_whose_observation_is_unfit():
    with opened(EnvSettings(id="tests.envs:Spiky-v0", kwargs={"spoils": "shape", "when": 2}, workers=1)) as sampler:
        with pytest.raises(DataError, match="of shape") as caught:
            sampler.collect(lambda *_: [0, 1], 3)
        assert (caught.value.env, caught.value.time) == (1, 2)


@graphless
@pytest.mark.parametrize("method", ["__init__", "reset"])
@pytest.mark.parametrize("kind", [TypeError, ValueError, OSError])
def test_an_error_at_the_start_keeps_its_line(mine, method, kind):
    def broken(self, **_):
        raise kind("no licence")

    place = rf"test_own_envs.py, line {broken.__code__.co_firstlineno + 1}\)"
    plain = (TypeError, "reset") != (kind, method)  # That one keeps its whole traceback.
    expected = (
        pytest.raises(ConfigError, match=f"{kind.__name__}: no licence.*{place}") if plain else pytest.raises(kind)
    )
    with expected, setting_up():
        opened(mine(**{method: broken}))


@graphless
def test_global_generators_follow_each_episodes_seed_wherever_it_runs():
    def played(sampler, steps):
        return dataclasses.asdict(sampler.collect(lambda *_: 0, steps))

    settings, own = EnvSettings(id="tests.envs:Dice"), (np.random.get_bit_generator(), random.getstate())
    with opened(settings) as here, opened(settings.model_copy(update={"workers": 2})) as there:
        first = played(here, 4)
        np.testing.assert_equal(played(there, 4), first)
        assert len(np.unique(first["observations"])) == first["observations"].size
        with opened(settings) as resumed:
            assert resumed.restore([there.env_state(env) for env in range(2)]) == []
            np.testing.assert_equal(played(resumed, 5), played(here, 5))
    assert own == (np.random.get_bit_generator(), random.getstate())


@graphless
def test_an_environment_keeps_its_working_folder_and_the_run_its_own(tmp_path, monkeypatch):
    (tmp_path / "simulator/data").mkdir(parents=True)
    (tmp_path / "mover.py").write_text(
        "import os\nfrom tests.envs import Counter\nos.chdir('simulator')\n"
        "class Env(Counter):\n"
        "    def __init__(self): super().__init__(); os.chdir('data')\n"
        "    def step(self, action): open('stepped', 'w').close(); return super().step(action)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with opened(EnvSettings(id="mover:Env")) as sampler:
        sampler.collect(lambda *_: 0, 1)
        assert Path.cwd() == tmp_path and os.listdir("simulator/data") == ["stepped"]  # noqa: PTH208
    del sys.modules["mover"]


@graphless
def test_an_evaluation_opens_no_more_environments_than_training(mine):
    changes = []
    members = {"__init__": lambda self: changes.append(1), "close": lambda self: changes.append(-1)}
    assert scores(mine({"count": 2}, **members), 5) == [3] * 5
    assert np.cumsum(changes).max() == 2 and sum(changes) == 0


def spaces_of(settings):
    return adapt(make_env(settings), settings)


@graphless
@pytest.mark.parametrize(
    ("shape", "channels"),
    [
        *((shape, "last") for shape in [(10, 10, 12), (84, 84, 4), (210, 160, 3), (6, 7, 2), (60, 80, 9)]),
        *((shape, "first") for shape in [(12, 10, 10), (3, 210, 160), (17, 9, 9), (4, 3, 8, 8)]),
        *((shape, "unclear") for shape in [(8, 8, 8), (10, 20, 12)]),
    ],
)
def test_the_axis_of_channels_follows_from_the_shape(mine, shape, channels):
    assert spaces_of(mine(observation_space=Box(0, 1, shape))).channels == channels


def encoded(spaces, observation, conv):
    """The encoder, and its features of one observation."""
    encoder = Encoder("", spaces, NetworkSettings(conv=conv), None, np.random.default_rng(0), None)
    x = input_variable("x", observation.dtype, 1 + observation.ndim)
    return encoder, compile_function([x], encoder(x))(observation[None])[0]


@graphless
def test_an_unclear_image_needs_its_axis_named_unless_it_is_a_stack(mine):
    with pytest.raises(ValueError, match="Set env.channels"):
        encoded(spaces_of(mine(observation_space=Box(0, 1, (4, 4, 4)))), np.zeros((4, 4, 4)), "minatar")
    assert spaces_of(mine({"channels": "last"}, observation_space=Box(0, 1, (4, 4, 4)))).channels == "last"
    stack = mine(wrap=lambda env: gym.wrappers.FrameStackObservation(env, 4), observation_space=Box(0, 1, (4, 9)))
    assert spaces_of(stack).channels == "first"


@pytest.mark.parametrize(
    ("shape", "planes"),
    [
        ((3, 3), lambda x: x[None]),
        ((3, 3, 5), lambda x: x.transpose(2, 0, 1)),
        ((4, 3, 3, 2), lambda x: np.array([frame[..., colour] for frame in x for colour in range(2)])),
    ],
)
def test_a_convolution_sees_each_plane_whole(mine, shape, planes, rng):
    image = rng.integers(256, size=shape, dtype=np.uint8)
    encoder, features = encoded(spaces_of(mine(observation_space=Box(0, 255, shape, np.uint8))), image, "minatar")
    filters, biases = (param.get_value() for param in encoder.get_params())
    expected = (filters * planes(image) / 255).sum((1, 2, 3)) + biases
    np.testing.assert_allclose(features, np.maximum(expected, 0), atol=1e-5)


@graphless
@pytest.mark.parametrize("wrap", [lambda env: env, gym.wrappers.FlattenObservation])
def test_each_part_is_scaled_as_it_would_be_alone(mine, wrap):
    space = Dict(a=Tuple([BYTES, Discrete(2)]), b=Box(0, 255, (1,)))
    spaces = spaces_of(mine(wrap=wrap, observation_space=space))
    np.testing.assert_allclose(encoded(spaces, np.float32([255, 51, 0, 1, 7]), "none")[1], [1, 0.2, 0, 1, 7], 1e-6)


@graphless
def test_ppo_learns_from_a_batch_of_one(mine):
    def step(self, action):
        return np.ones(2, np.float32), float(action), True, False, {}

    agent = {"name": "ppo", "rollout_steps": 1, "minibatch_size": 1, "epochs": 1}
    env_id = mine(step=step, reset=lambda self, **_: (np.ones(2, np.float32), {})).id
    driver = make(env_id, agent, count=1, steps=150)
    assert train(driver) == 1 and driver.agent.network.action_head.b.get_value() @ [-1, 1] > 0.1
