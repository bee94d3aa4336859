"""Parts, factors and masks: from an environment's spaces to an agent's arrays, and from a ``Spaces`` back."""

import itertools
import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from accel_opt.rl.envs import make_envs
from accel_opt.rl.envs.actions import translation
from accel_opt.rl.envs.descriptions import to_description, to_space
from accel_opt.rl.envs.interface import Part, Spaces
from accel_opt.rl.faults import DataError
from accel_opt.rl.settings import EnvSettings
from tests.rl.test_own_envs import mine, opened, scores  # noqa: F401

# ruff: noqa: F811  (the fixture `mine`)
pytestmark = pytest.mark.graphless
IMAGE = Box(0, 255, (8, 8, 3), np.uint8)
RELEASED = dict.fromkeys(["scale_parts", "factor_actions", "mask_actions", "strict"], False)


def spaces_of(settings):
    with opened(settings) as sampler:
        return sampler.spaces


def informing(*masks, ends=False):
    """Members of an environment that gives these masks in turn, the first at a reset."""

    def step(self, action):
        self.time += 1
        return np.zeros(2), 0, ends, False, {"action_mask": masks[self.time]}

    def reset(self, **_):
        self.time = 0
        return np.zeros(2), {"action_mask": masks[0]}

    return {"reset": reset, "step": step}


@pytest.mark.parametrize(
    "space",
    [
        Box(np.float32([-np.inf, 0.1]), np.float32([3, np.inf])),
        Box(-(2**63), 2**63 - 1, (), np.int64),
        Box(0, 1, (2, 3), np.bool_),
        Dict([("z", Discrete(3, start=-1)), (7, Tuple([MultiBinary(2), MultiBinary((2, 3))])), ("a", IMAGE)]),
        MultiDiscrete([[2, 3], [4, 5]], np.int32, start=[[1, 0], [-2, 0]]),
    ],
    ids=range(5),
)
def test_a_space_is_made_again_from_its_description(space):
    again = to_space(description := to_description(space))
    assert again == space and repr(again) == repr(space) and len(description) < 400


def test_spaces_alone_give_the_flattening_and_the_actions(mine):
    space, taken = Dict(rest=Tuple([Discrete(3), Box(-1, 1, (2, 2))]), view=IMAGE, word=Text(2)), []
    seen = space.sample()
    members = {"observation_space": space, "action_space": MultiDiscrete([[5000, 3], [2, 2]], start=[[1, 0], [0, -1]])}
    members["step"] = lambda self, action: (taken.append(action) or seen, 0, False, False, {})
    with opened(mine(**members), [1]) as sampler:
        rollout = sampler.collect(lambda *_: [[4999, 1, 0, 1]], 1)
    spaces = Spaces.from_json(json.loads(json.dumps(sampler.spaces.to_json(), allow_nan=False)))
    assert {spaces} == {sampler.spaces} and spaces.factors == (5000, 3, 2, 2) and rollout.actions.dtype == np.int32
    parts = Part("rest.0", (3,)), Part("rest.1", (2, 2)), Part("view", (8, 8, 3), "last"), Part("word", (2,))
    assert spaces.parts == parts
    np.testing.assert_array_equal(rollout.observations[1, 0, spaces.spans[parts[2]]], seen["view"].ravel())
    given = seen | {"word": gym.spaces.flatten(space["word"], seen["word"])}
    flat = gym.spaces.flatten(to_space(spaces.observation_space), given)
    np.testing.assert_array_equal(rollout.observations[1, 0], flat)
    assert taken[0].tolist() == translation(spaces)(rollout.actions[0, 0]).tolist() == [[5000, 1], [0, 0]]


@pytest.mark.parametrize(
    ("other", "options", "dtype"),
    [
        ({"a": Discrete(3), "b": MultiBinary(2)}, {}, "uint8"),
        ({"a": Discrete(3)}, RELEASED, "float32"),
        ({"a": Box(0, 1, (1,))}, {}, "float32"),
    ],
)
def test_bytes_stay_bytes_if_every_part_allows_it(mine, other, options, dtype):
    assert spaces_of(mine(options, observation_space=Dict(view=IMAGE, **other))).observation_dtype == dtype


@pytest.mark.parametrize(("via", "workers"), [("observation", 0), ("info", 0), ("method", 0), ("method", 1)])
def test_a_mask_is_taken_from_wherever_it_is_put(via, workers):
    """The environment refuses a forbidden action, and its final observation allows none."""
    settings = EnvSettings(id="tests.envs:Doors-v0", kwargs={"via": via, "factors": [3, 4]}, workers=workers)

    def first_open(t, observations, first):
        mask = observations[:, sampler.spaces.mask]
        return np.stack([mask[:, :3].argmax(axis=1), mask[:, 3:].argmax(axis=1)], axis=1)

    with opened(settings) as sampler:
        rollout = sampler.collect(first_open, 21)
        with opened(settings.model_copy(update={"workers": 0})) as resumed:
            assert resumed.restore([sampler.env_state(env) for env in range(2)]) == []
    spaces, episodes = sampler.spaces, sampler.take_episodes()
    assert rollout.reached()[..., spaces.mask].sum(axis=2).T.tolist() == [[4, 0] * 10 + [4]] * 2
    assert spaces.observation_dtype == "uint8" and "action_mask" in to_space(spaces.observation_space).spaces
    assert [each.report for each in episodes] == [{"is_success": each.score == 2} for each in episodes]
    assert {each.score for each in episodes} == {0, 1, 2}


def test_taxis_mask_is_gymnasiums_and_a_released_run_has_none():
    name = next(name for name in gym.registry if name.startswith("Taxi"))
    with opened(EnvSettings(id=name), [5]) as sampler:
        state, info = gym.make(name).reset(seed=5)
        assert sampler.observations[0].tolist() == [*np.eye(500)[state], *info["action_mask"]]
    spaces = spaces_of(EnvSettings(id=name, **RELEASED))
    assert (spaces.observation_shape, spaces.observation_dtype, spaces.parts) == ((500,), "float32", ())
    kept = spaces_of(
        EnvSettings(id="tests.envs:Doors-v0", kwargs={"via": "observation", "factors": [2, 3]}, **RELEASED)
    )
    assert (kept.mask, kept.factors, kept.action_size, kept.observation_shape) == (None, (), 6, (7,))


def test_of_stacked_frames_the_latest_mask_counts(mine):
    space = Dict(action_mask=Box(0, 1, (2,)), grey=Box(0, 255, (5, 3), np.uint8))
    turns = itertools.cycle(np.eye(2))

    def step(self, action):
        return space.sample() | {"action_mask": next(turns)}, 0, False, False, {}

    stack = {"wrappers": [{"name": "FrameStackObservation", "kwargs": {"stack_size": 3}}]}
    with opened(mine(stack, observation_space=space, step=step, reset=lambda s, **_: (step(s, 0)[0], {})), [1]) as envs:
        seen, spaces = envs.collect(lambda *_: 0, 3).observations, envs.spaces
    np.testing.assert_array_equal(seen[:, 0, spaces.mask], [[1, 0], [0, 1]] * 2)
    assert spaces.parts[-1] == Part("grey", (3, 5, 3), "first", stacked=True) and not spaces.stacked
    assert spaces.observation_dtype == "uint8"


@pytest.mark.parametrize("stack", [[], [{"name": "FrameStackObservation", "kwargs": {"stack_size": 2}}]])
def test_a_mask_is_found_beneath_the_users_own_flattening(stack):
    def masks(wrappers):
        with opened(EnvSettings(id="tests.envs:Doors-v0", kwargs={"via": "observation"}, wrappers=wrappers)) as envs:
            rollout = envs.collect(lambda t, seen, first: seen[:, envs.spaces.mask].argmax(axis=1), 5)
        return rollout.observations[..., envs.spaces.mask]

    np.testing.assert_array_equal(masks([*stack, {"name": "FlattenObservation"}]), masks([]))


def test_looking_for_a_mask_costs_no_reset(mine):
    seeds = []
    make_envs(mine(reset=lambda self, seed, options: (seeds.append(seed) or np.zeros(2), {})), [7, 8]).reset()
    assert seeds == [7, 8]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (informing([1, 0, 1]), "mask of 3 entries, which must have 2, one for each action"),
        (informing([1, 1]) | {"action_space": MultiBinary(2)}, r"must have 4, .* factors \[2, 2\], end to end"),
        (informing([1]) | {"action_space": Box(-1, 1, (1,))}, "is for a Box .* env.mask_actions=false"),
        ({"observation_space": Dict(action_mask=MultiBinary(3))}, "mask of mine:make has 3 entries, and must have 2"),
        ({"observation_space": Dict(action_mask=Discrete(2))}, "must be a MultiBinary or a Box"),
        (informing([1, 1], [0, -np.inf]), "mask with -inf at step 1, which must have 1 for allowed"),
        (informing([1, 1], "ab"), "mask 'ab' at step 1, which does not consist of numbers"),
        (informing([1, 1], None), "gave no action mask at step 1"),
        (informing(None, [1, 1]), "which its first reset did not give"),
        (informing([0, 0]), "allows no action, though"),
        (
            informing(([1, 1], [1, 0]), ([1, 1], [0, 0])) | {"action_space": MultiDiscrete([2, 2])},
            "environment 0 of mine:make gave an action mask at step 1, which allows no action in factor 1",
        ),
    ],
    ids=range(11),
)
def test_a_bad_mask_gets_a_clear_error(mine, members, message):
    with pytest.raises((ValueError, DataError), match=message):
        scores(mine(**members))


def test_a_terminal_state_need_not_have_a_mask(mine):
    assert scores(mine(**informing([1, 1], None, ends=True))) == [0]
    assert scores(mine(action_masks=lambda self: [[1, 1]][self.time // 3])) == [3]


def test_of_the_last_info_only_numbers_are_reported(mine):
    numbers = {"won": np.bool_(True), "level": 3, "speed": np.float16(0.5), "left": np.array([2])}
    odd = {"name": "a", "nan": np.nan, "huge": 10**400, "pair": np.ones(2), "episode": {"r": 1}, "none": None, 5: 1}
    odd |= {"complex": np.complex64(1), "word": np.str_("1"), "\ud800": 1, "space": Discrete(2)}
    for info, expected in [(numbers | odd, {"won": 1, "level": 3, "speed": 0.5, "left": 2}), (None, {})]:
        with opened(mine(step=lambda self, action, info=info: (np.zeros(2), 0, False, True, info)), [1]) as sampler:
            sampler.collect(lambda *_: 0, 1)
        assert sampler.take_episodes()[0].report == expected
