"""A trained agent as a function from an environment's own observations to its own actions, in Python and as ONNX."""

from collections.abc import Container, Mapping
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete
from numpy.typing import ArrayLike

from accel_opt.graph import T, compile_function
from accel_opt.graph.onnx import Port, to_model
from accel_opt.graph.walk import substitute
from accel_opt.rl.agents import Agent
from accel_opt.rl.encoder import input_variable
from accel_opt.rl.envs.descriptions import to_space
from accel_opt.rl.space_graphs import Path, agents_observations, leaves, options, own_actions

Seed: TypeAlias = np.random.Generator | int | None


class _Graph:
    """``Agent.policy``, with the environment's spaces on either side of it."""

    def __init__(self, agent: Agent) -> None:
        spaces = agent.spaces
        self.observation_space, self.action_space = to_space(spaces.observation_space), to_space(spaces.action_space)
        self.leaves = dict(leaves(self.observation_space))
        self.raw = [
            input_variable(".".join(map(str, path)) or "observations", leaf.dtype, 1 + len(leaf.shape or ()))
            for path, leaf in self.leaves.items()
        ]
        _, self.noise, self.state, self.first = agent.policy_inputs()
        self.observations = agents_observations(spaces, self.observation_space, self.raw)
        # Training begins with a state of zeros too. So a model needs no other input to be told of a new episode.
        first = self.first | T.eq(self.state, 0).all(axis=1) if agent.memory_size else self.first
        actions, self.next_state = agent.policy(self.observations, self.noise, self.state, first)
        self.actions = own_actions(spaces, self.action_space, actions)


class LoadedPolicy:
    """Calling it gives the greedy actions for a batch of observations.

    Observations are the environment's own, after ``env.wrappers``, with a batch axis first. Those of a Dict or a Tuple
    are a dict or a tuple of such arrays. Actions are the environment's own too, in a numpy array with the same rows.

    Attributes:
        observation_space: The Gymnasium space of one observation.
        action_space: That of one action.
        recurrent: Whether it has a state, and so plays by ``step`` alone.
    """

    def __init__(self, agent: Agent) -> None:
        graph = _Graph(agent)
        self.observation_space: gym.Space = graph.observation_space
        self.action_space: gym.Space = graph.action_space
        self.recurrent: bool = agent.memory_size > 0
        self._agent, self._leaves = agent, graph.leaves
        outputs = [graph.actions, graph.next_state]
        if agent.spaces.mask is not None:
            outputs.append(T.neq(graph.observations[:, agent.spaces.mask], 0))
        self._compute = compile_function([*graph.raw, graph.noise, graph.state, graph.first], outputs, log_name="act")

    def __call__(self, observations: Any) -> np.ndarray:
        return self._without_state(observations, None)

    def sample(self, observations: Any, rng: Seed = None) -> np.ndarray:
        """Actions drawn from the policy. ``rng`` is a numpy Generator or a seed; without one, each call differs."""
        return self._without_state(observations, np.random.default_rng(rng))

    def initial_state(self, rows: int) -> np.ndarray:
        """The state for so many episodes to begin with. Unless the policy is ``recurrent``, it has no columns."""
        return np.zeros((rows, self._agent.memory_size), np.float32)

    def step(
        self, observations: Any, state: ArrayLike, first: ArrayLike, *, rng: Seed = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The actions, and the state for the next step.

        Args:
            observations: A row for each environment.
            state: What ``initial_state`` or the last step gave. It is not changed.
            first: Whether the observation begins an episode, which resets its state: for each row, or for all.
            rng: With a numpy Generator or a seed the actions are drawn, and else they are greedy.
        """
        arrays = self._arrays(observations)
        state, first, wanted = np.asarray(state), np.asarray(first), (len(arrays[0]), self._agent.memory_size)
        if state.shape != wanted:
            raise ValueError(
                f"state must have shape {wanted} for these observations, and has {state.shape}. Pass what "
                f"initial_state({wanted[0]}) or the last step gave."
            )
        _require_finite(state, "state")
        if first.dtype != bool or first.shape not in ((), wanted[:1]):
            raise ValueError(
                f"first must be a bool, or {wanted[0]} of them, one for each row. It is {first.dtype} of shape "
                f"{first.shape}."
            )
        return self._play(arrays, state, first, None if rng is None else np.random.default_rng(rng))

    def _without_state(self, observations: Any, rng: np.random.Generator | None) -> np.ndarray:
        if self.recurrent:
            raise TypeError(
                "This policy is recurrent, and needs its state: begin with `state = policy.initial_state(rows)`, and "
                "act by `actions, state = policy.step(observations, state, first)`."
            )
        arrays = self._arrays(observations)
        return self._play(arrays, self.initial_state(len(arrays[0])), np.array(False), rng)[0]

    def _play(
        self, arrays: list[np.ndarray], state: np.ndarray, first: np.ndarray, rng: np.random.Generator | None
    ) -> tuple[np.ndarray, np.ndarray]:
        rows, spaces = len(state), self._agent.spaces
        if not rows:
            return np.zeros((0, *(self.action_space.shape or ())), self.action_space.dtype), self.initial_state(0)
        noise = self._agent.draw_noise(rng, rows) if rng else np.zeros((rows, spaces.action_size), np.float32)
        given = [*arrays, noise, state, np.broadcast_to(first, rows)]
        # Each size of batch is compiled for itself, so there are only powers of two.
        if (padded := 1 << (rows - 1).bit_length()) > rows:
            given = [array.take(np.arange(padded), axis=0, mode="clip") for array in given]
        actions, state, *masks = (result[:rows] for result in self._compute(*given))
        for mask in masks:
            allowed = np.logical_or.reduceat(mask, np.cumsum([0, *spaces.factors[:-1]]), axis=1).all(axis=1)
            if not allowed.all():
                raise ValueError(f"The action mask in row {allowed.argmin()} of the observations allows no action.")
        return actions, state

    def _arrays(self, observations: Any) -> list[np.ndarray]:
        """One for each leaf, checked."""
        arrays = {path: _checked(self._found(observations, path), leaf, path) for path, leaf in self._leaves.items()}
        if len(set(map(len, arrays.values()))) > 1:
            rows = ", ".join(f"{_label(path)} has {len(array)}" for path, array in arrays.items())
            raise ValueError(f"All parts of the observations must have the same number of rows, but {rows}.")
        return list(arrays.values())

    def _found(self, value: Any, path: Path) -> Any:
        space: Any = self.observation_space
        for depth, key in enumerate(path):
            label = _label(path[:depth])
            if isinstance(space, gym.spaces.Dict):
                if not isinstance(value, Mapping):
                    raise TypeError(
                        f"{label} must be a dict with the keys {list(space)} and a batch under each, not "
                        f"{type(value).__name__}."
                    )
                if key not in value:
                    raise ValueError(
                        f"{label} lacks the key {key!r}. It must have {list(space)}, and has {list(value)}."
                    )
            elif not isinstance(value, tuple | list) or len(value) != len(space):
                raise TypeError(f"{label} must be a tuple of {len(space)} batches, one for each part of {space}.")
            space, value = space[key], value[key]
        return value


def _label(path: Path) -> str:
    return "observations" + "".join(f"[{key!r}]" for key in path)


def _require_finite(array: np.ndarray, label: str) -> None:
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{label} must be an array of numbers, but holds {array.dtype} values.")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError(f"Row {np.argwhere(~np.isfinite(array))[0, 0]} of {label} is not finite.")


def _checked(value: Any, space: gym.Space, path: Path) -> np.ndarray:
    label, shape = _label(path), space.shape or ()
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{label} must be one array, with a batch axis first: {error}") from error
    if array.dtype == object:
        raise TypeError(f"{label} must be an array of numbers, not {type(value).__name__}.")
    if not array.ndim or array.shape[1:] != shape:
        fix = " For one observation, add that axis: np.asarray(x)[None]." if array.shape == shape else ""
        wanted = ", ".join(["rows", *map(str, shape)])
        raise ValueError(f"{label} must have shape ({wanted}), with a batch axis first, and has {array.shape}.{fix}")
    _require_finite(array, label)
    if isinstance(space, Discrete | MultiDiscrete):
        least, counts = options(space)
        if (outside := (array < least) | (array > least + (counts - 1))).any():
            raise ValueError(f"Row {np.argwhere(outside)[0, 0]} of {label} has {array[outside][0]}, outside {space}.")
    return array


def to_onnx(agent: Agent) -> Any:
    """The greedy policy as an ``onnx.ModelProto``, with the agent's present parameters.

    Its inputs are ``observations``, or each leaf of a Dict or a Tuple under its path, and then ``state`` if it is
    recurrent. Its outputs are ``actions``, and then ``next_state``. Zeros in a row of the state begin an episode.
    """
    graph = _Graph(agent)
    rows = graph.raw[0].shape[0]
    inputs: dict[str, Port] = {}
    for variable, leaf in zip(graph.raw, graph.leaves.values(), strict=True):
        inputs[_unused(variable.name, inputs)] = Port(variable, (None, *(leaf.shape or ())))
    outputs = {_unused("actions", inputs): graph.actions}
    zeros = {graph.noise: (rows, agent.spaces.action_size), graph.first: (rows,)}
    if agent.memory_size:
        inputs[_unused("state", inputs)] = Port(graph.state, (None, agent.memory_size))
        outputs[_unused("next_state", inputs)] = graph.next_state
    else:
        zeros[graph.state] = (rows, 0)
    greedy = substitute(list(outputs.values()), {v: T.zeros(shape, v.dtype) for v, shape in zeros.items()})
    return to_model(inputs, dict(zip(outputs, greedy, strict=True)), name="policy")


def _unused(name: str, taken: Container[str]) -> str:
    """An environment's own keys go first."""
    while name in taken:
        name += "_"
    return name
