"""A user's own DeviceEnv: what it may do, what is refused, and how it runs on the host."""

import contextlib
import functools
import sys
import types

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from gymnasium.utils.env_checker import check_env

import accel_opt as ao
from accel_opt.rl.envs import make_envs
from accel_opt.rl.envs.actions import translation
from accel_opt.rl.envs.adapting import adapt
from accel_opt.rl.envs.device import load, obstacle
from accel_opt.rl.envs.device.checked import _enable_x64
from accel_opt.rl.envs.making import make_env
from accel_opt.rl.settings import EnvSettings
from tests import ranks

KEY = jax.random.key(0)
ZERO = np.zeros(1, "float32")


class Counter(ao.DeviceEnv):
    observation_space, action_space = Box(-9, 9, (1,)), Discrete(2)

    def reset(self, key):
        return {"x": jnp.zeros(1)}, ZERO

    def step(self, key, state, action):
        return {"x": state["x"] + 1}, state["x"] + 1, action, False


@pytest.fixture
def mine(monkeypatch):
    """Makes the settings of a Counter with some of its members replaced."""
    monkeypatch.setitem(sys.modules, "mine", module := types.ModuleType("mine"))

    def settings(kwargs=None, **members):
        module.Env = type("Env", (Counter,), members)
        return EnvSettings(id="mine:Env", kwargs=kwargs or {})

    return settings


def starting(state, observation=ZERO):
    return {"reset": lambda self, key: (state, observation)}


def stepping(function):
    return {"step": lambda self, key, state, action: function(state, action)}


def remember(self, key, state, action):
    self.last = action
    return state, ZERO, 0, False


def on_the_host(value):
    return jax.pure_callback(np.float32, jax.ShapeDtypeStruct((), "float32"), value)


FAULTS = {
    "it has no action_space": {"action_space": None},
    "observation_space must be one of gymnasium.spaces": {"observation_space": (4,)},
    "have no fixed size": {"observation_space": gym.spaces.Sequence(Discrete(2))},
    "action space Text.* is not supported": {"action_space": Text(3)},
    "max_episode_steps must be an integer": {"max_episode_steps": 0},
    "abstract method": {"step": ao.DeviceEnv.step},
    r"reset must return 2 results \(state, observation\), not 1": {"reset": lambda self, key: jnp.zeros(2)},
    "step must return 4 results .*, not 5": stepping(lambda s, a: (s, ZERO, 0, False, {})),
    r"reset's observation has the shape \(2,\), but its space has \(1,\)": starting({"x": ZERO}, np.zeros(2)),
    r"step's observation has the shape \(\)": stepping(lambda s, a: (s, 0.0, 0, False)),
    "observation is float32, but its space holds uint8": {"observation_space": Box(0, 255, (1,), np.uint8)},
    r"must be a dict with the keys \['a'\]": {"observation_space": Dict(a=Discrete(2))},
    r"observation\[0\] is 10, outside its space's -9 to 9": starting({"x": ZERO}, ZERO + 10),
    r"observation\[0\] is nan": starting({"x": ZERO}, ZERO + np.nan),
    r"reward must be a scalar, but has the shape \(1,\)": stepping(lambda s, a: (s, ZERO, ZERO, False)),
    "reward is of type NoneType": stepping(lambda s, a: (s, ZERO, None, False)),
    "terminated must be a bool, not float32": stepping(lambda s, a: (s, ZERO, False, 1.0)),
    r"state\['x'\] has the shape \(1,\) after reset, but \(\) after": stepping(lambda s, a: ({"x": 0}, ZERO, 0, False)),
    r"lacks state\['x'\] and adds state\['y'\]": stepping(lambda s, a: ({"y": ZERO}, ZERO, 0, False)),
    r"state\['x'\] is int32 after reset, but float32 after step": starting({"x": np.zeros(1, "int32")})
    | stepping(lambda s, a: ({"x": s["x"] + 0.5}, ZERO, 0, False)),
    r"state\['name'\] is of type str": starting({"x": ZERO, "name": "a"}),
    "bfloat16, which a checkpoint cannot hold": starting({"x": ZERO.astype(jnp.bfloat16)}),
    r"its step \(.*test_users_envs.py, line \d+\): Python's `if`": stepping(
        lambda s, a: (s, ZERO, 1 if a else 0, True)
    ),
    "given to numpy": stepping(lambda s, a: (s, np.sin(s["x"]), 0, False)),
    "KeyError: 'y'": stepping(lambda s, a: (s, s["y"], 0, False)),
    "cannot trace its step .*vmap": stepping(lambda s, a: (s, ZERO, on_the_host(a), False)),
    "draws from numpy.random": stepping(lambda s, a: (s, ZERO, np.random.rand(), False)),
    r"'action_mask'\] has the shape \(3,\), but its space has \(2,\)": {"action_masks": lambda self, s: [1, 1, 0]},
    r"'action_mask'\] has -1, and must have 1 for allowed": {"action_masks": lambda self, state: jnp.array([0, -1])},
    "episode_info must return a dict of numbers, not float": {"episode_info": lambda self, state: 1.0},
    "sets self.last": {"step": remember},
}


@pytest.mark.graphless
@pytest.mark.parametrize("message", FAULTS, ids=range(len(FAULTS)))
def test_a_fault_gets_one_clear_error(mine, message):
    with pytest.raises(ValueError, match=f"^Cannot .* the environment 'mine:Env'.*{message}") as caught:
        load(mine(**FAULTS[message]))
    assert "\n" not in str(caught.value)


def test_states_have_one_strong_form_that_can_be_stored(mine):
    def reset(self, key):
        return {"sum": 0, "echo": 0, "flag": False, "spent": jnp.float32(1), "time": 0, "key": key}, [0]

    def step(self, key, state, action):
        carried, draw = jax.random.split(state["key"])
        new = {"sum": state["sum"] + jax.random.uniform(draw), "echo": state["sum"], "flag": action, "spent": 0}
        return new | {"time": state["time"] + 1, "key": carried}, [new["sum"]], 1, False

    @jax.jit
    def play(key):
        first, observation = env.reset(key)
        last, steps = jax.lax.scan(lambda state, _: ((out := env.step(key, state, 1))[0], out[1:]), first, length=2)
        return first, last, observation, *steps

    env = load(mine(reset=reset, step=step))
    first, last, *results = play(KEY)
    dtypes = {"sum": "float32", "echo": "float32", "flag": "int32", "spent": "float32", "time": "int32"}
    for state in (first, last):
        assert {name: leaf.dtype for name, leaf in state.items()} == dtypes | {"key": "uint32"}
        safetensors.numpy.save(jax.tree.map(np.asarray, state))
    assert [result.dtype for result in results] == ["float32", "float32", "float32", "bool"]
    assert not any(leaf.weak_type for leaf in jax.tree.leaves([first, last, results]))
    carried, one = jax.random.split(KEY)
    one, two = jax.random.uniform(one), jax.random.uniform(jax.random.split(carried)[1])
    np.testing.assert_allclose([last["echo"], last["sum"], last["time"]], [one, one + two, 2], rtol=1e-6)


@pytest.mark.parametrize(
    "space",
    [
        Box(0, 255, (2, 3), np.uint8),
        Box(0, 1, (3,), np.bool_),
        Box(-5, 5, (2,), np.float64),
        Discrete(4, start=-1),
        Dict(
            b=Tuple([MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-2, 5]]), MultiBinary(3)]),
            a=Box(-1, 1, (2, 2)),
            c=Discrete(3),
        ),
    ],
    ids=lambda space: f"{type(space).__name__}-{space.dtype}",
)
def test_observations_come_as_gymnasium_flattens_them(mine, space):
    space.seed(0)
    sample = space.sample()
    settings = mine(observation_space=space, **starting((), sample), **stepping(lambda s, a: (s, sample, 0, False)))
    env, hosted = load(settings), make_env(settings)
    expected = sample if isinstance(space, Box) else gym.spaces.flatten(space, sample)
    assert env.spaces == adapt(hosted, settings) and hosted.unwrapped.reset()[0] in space
    for observation in jax.jit(lambda: (env.reset(KEY)[1], env.step(KEY, (), 0)[1]))():
        assert observation.dtype == env.spaces.observation_dtype
        np.testing.assert_array_equal(observation, expected.astype(observation.dtype))
    np.testing.assert_allclose(make_envs(settings, [0]).reset()[0], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("space", "action", "expected"),
    [
        (Discrete(3, start=-1), 0, [-1, -1]),
        (Box(np.float32([[-1], [0]]), np.float32([[1], [2]])), [-3.0, 0.5], [-1, 1.5]),
        (Box(np.float32([5, -np.inf]), np.float32([np.inf, np.inf])), [0.5, 7.0], [6.5, 7]),
        (Box(0, 3, (2,), np.int64), [0.1, 0.6], [2, 3]),
        (MultiDiscrete([2, 3], start=[1, -1]), 5, [2, 1]),
        (MultiBinary(2), 2, [1, 0]),
        (MultiDiscrete([[2], [9999]], start=[[1], [-1]]), [1, 7], [2, 6]),
        (MultiBinary((7, 9)), [1] + [0] * 62, [1, 0]),
    ],
)
def test_actions_are_translated_as_on_the_host(mine, space, action, expected):
    def echo(state, action):
        assert action.shape == space.shape
        return state, jnp.resize(action, 2), 0, False

    settings = mine(action_space=space, observation_space=Box(-9, 9, (2,)), **starting((), [0, 0]), **stepping(echo))
    settings = settings.model_copy(update={"factor_actions": isinstance(action, list)})
    hosted = make_env(settings)
    hosted.reset()
    assert hosted.step(translation(adapt(hosted, settings))(np.array(action)))[0].tolist() == expected
    assert jax.jit(load(settings).step)(KEY, (), np.array(action))[1].tolist() == expected


@pytest.mark.graphless
def test_a_methods_mask_and_an_episodes_numbers_are_the_same_on_the_host(mine):
    members = {"action_masks": lambda self, state: (True, state["x"] > 0), "max_episode_steps": 1}
    settings = mine(**members, episode_info=lambda self, state: {"far": 3 * state["x"], "all": jnp.ones(2)})
    env = load(settings)
    state, observation, *_ = env.step(KEY, env.reset(KEY)[0], 0)
    assert (observation.tolist(), env.reported, env.report(state).tolist()) == ([1, 1, 1], ["far"], [3])
    with contextlib.closing(make_envs(settings, [0])) as envs:
        assert envs.spaces == env.spaces and envs.reset()[:, env.spaces.mask].tolist() == [[1, 0]]
        step = envs.step(np.zeros(1, int))
    assert (step.finals[0].tolist(), step.reports) == ([1, 1, 1], {0: {"far": 3}})


@pytest.mark.graphless
def test_kwargs_go_to_the_constructor_and_set_the_time_limit(mine):
    def init(self, size=3):
        self.max_episode_steps = size

    cases = [({}, 3), ({"size": 5}, 5), ({"size": None}, None), ({"size": 5, "max_episode_steps": 2}, 2)]
    assert [load(mine(kwargs, __init__=init)).max_episode_steps for kwargs, _ in cases] == [n for _, n in cases]
    with pytest.raises(ValueError, match="'mine:Env' .*unexpected keyword argument 'sise'"):
        load(mine({"sise": 5}, __init__=init))


@pytest.mark.graphless
def test_a_function_counts_if_it_says_what_it_makes(mine):
    def annotated() -> "Counter":
        return Counter()

    vars(sys.modules["mine"]).update(annotated=annotated, partial=functools.partial(Counter), bare=lambda: Counter())
    assert [obstacle(EnvSettings(id=f"mine:{name}")) for name in ("annotated", "partial")] == [None, None]
    assert make_env(EnvSettings(id="mine:annotated")).reset()[0] == 0
    with pytest.raises(ValueError, match="say so in its return annotation"):
        make_env(EnvSettings(id="mine:bare"))


def test_on_the_host_draws_are_float32_whatever_the_process_has_set(mine):
    def step(self, key, state, action):
        return state, ZERO, jax.random.uniform(key).dtype.itemsize + jnp.zeros(()), False

    with _enable_x64(True):
        env = make_env(mine(step=step))
        env.reset()
        assert env.step(0)[1] == 4


def test_on_the_host_a_time_limit_keeps_the_last_observation(mine):
    with contextlib.closing(make_envs(mine(max_episode_steps=2), [0])) as envs:
        envs.reset()
        steps = [envs.step(np.ones(1, int)) for _ in range(3)]
    assert [step.observations.item() for step in steps] == [1, 0, 1] and steps[1].finals == {0: 2}
    assert [(step.terminated.item(), step.truncated.item()) for step in steps] == [(0, 0), (0, 1), (0, 0)]


@pytest.mark.graphless
@pytest.mark.filterwarnings("ignore:.*(different from the unwrapped|not having a spec)")
def test_the_example_runs_on_the_device_on_the_host_and_in_a_worker(monkeypatch):
    monkeypatch.syspath_prepend(ranks.ROOT / "examples")
    settings = EnvSettings(id="device_env:Puck", kwargs={"wind": 0.02})
    assert obstacle(settings) is None and load(settings).max_episode_steps == 100
    check_env(make_env(settings), skip_render_check=True)

    def steer(settings):
        with contextlib.closing(make_envs(settings, [1, 2])) as envs:
            seen, arrivals = [envs.reset()], 0
            for _ in range(100):
                step = envs.step(np.argmax(seen[-1] @ sys.modules["device_env"].PUSHES.T, axis=1))
                seen.append(step.observations)
                arrivals += step.terminated.sum()
        assert arrivals > 6 and not np.allclose(*seen[0])
        return seen

    np.testing.assert_array_equal(steer(settings), steer(settings.model_copy(update={"workers": 1})))


@pytest.mark.graphless
def test_other_environments_do_without_jax():
    code = """
        import sys, accel_opt as ao, accel_opt.rl.envs.making as making
        ao.DeviceEnv
        making.make_env(making.EnvSettings(id="gymnasium.envs.classic_control:CartPoleEnv"))
        assert "jax" not in sys.modules
    """
    assert ranks.run_code(None, code) == (0, "")
