"""A DeviceEnv held to its contract, and adapted to an agent's arrays."""

import contextlib
from collections.abc import Iterator, Mapping

import gymnasium as gym
import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict

from accel_opt import _user_code
from accel_opt.rl.envs import masks
from accel_opt.rl.envs.adapting import describe
from accel_opt.rl.envs.device import spaces
from accel_opt.rl.envs.device.spaces import MisfitError
from accel_opt.rl.envs.device.states import StateForm
from accel_opt.rl.envs.device_env import DeviceEnv, PyTree
from accel_opt.rl.envs.observing import is_figure
from accel_opt.rl.settings import EnvSettings

# JAX 0.7 has it among its experiments.
_enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64
_RESULTS = {"reset": ("state", "observation"), "step": ("state", "observation", "reward", "terminated")}
_STARTS_CHECKED = 16
_NUMBERS = (np.bool_, np.integer, np.floating)


def in_32_bits() -> contextlib.AbstractContextManager[object]:
    """An environment computes alike whatever its caller has set."""
    return _enable_x64(False)


class CheckedEnv:
    """One environment, without a batch axis. Its functions are pure, and work inside ``jit``, ``scan`` and ``vmap``.

    ``reset`` and ``step`` take an agent's actions and give the observations that the host would. Their states have
    one tree, shapes and dtypes, and hold only ordinary arrays. The caller counts time and resets.

    Trace them with JAX in 32 bits: JAX 0.7 cannot lower a 32-bit part of a 64-bit trace.
    """

    #: Whether its integers are wider than their space's. A step whose observation does not fit then pays NaN.
    may_wrap = False

    def __init__(self, env: DeviceEnv, max_episode_steps: int | None, settings: EnvSettings) -> None:
        """Traces ``env``, and raises ValueError for what would go wrong in training."""
        self._env, self.max_episode_steps = env, max_episode_steps
        self.observation_space, self.action_space = _space(env, "observation_space"), _space(env, "action_space")
        self.spaces = describe(self.observation_space, self.action_space, settings)
        asks = settings.mask_actions is not False and callable(getattr(env, "action_masks", None))
        #: The environment's own space of observations, if its method's mask is added to them.
        self._unmasked = self.observation_space if asks and not masks.has_mask(self.observation_space) else None
        if self._unmasked is not None:
            self.observation_space = masks.space_with_mask(self._unmasked, self.spaces.action_size)
            self.spaces = describe(self.observation_space, self.action_space, settings)
        with in_32_bits(), _purely(env):
            self._form = self._find_form()
            jax.eval_shape(lambda: jax.vmap(self._first_step)(jax.random.split(_any_key())))
            #: The names of the numbers in ``report``.
            self.reported = list(jax.eval_shape(lambda: self._episode_info(self.reset(_any_key())[0])))

    def reset(self, key: jax.Array) -> tuple[PyTree, jax.Array]:
        with in_32_bits():
            state, observation = self.own_reset(key)
            return state, self._flatten(observation, "reset")

    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, jax.Array, jax.Array, jax.Array]:
        """The next state and observation, the reward, and whether the episode terminated."""
        with in_32_bits():
            state, observation, reward, terminated = self.own_step(key, state, self._translate(action))
            for has_wrapped in spaces.wrapped(self.observation_space, observation):
                self.may_wrap, reward = True, jnp.where(has_wrapped, np.nan, reward)
            return state, self._flatten(observation, "step"), reward, terminated

    def report(self, state: PyTree) -> jax.Array:
        """The numbers for an episode that ends in this state."""
        with in_32_bits():
            info = self._episode_info(state)
            return jnp.array([info[name] for name in self.reported], np.float32)

    def _episode_info(self, state: PyTree) -> dict[str, jax.Array]:
        with _tracing("episode_info"):
            info = self._env.episode_info(self._form.unpack(state))
        if not isinstance(info, Mapping):
            raise MisfitError(f"episode_info must return a dict of numbers, not {type(info).__name__}")
        return {
            name: jnp.asarray(value, np.float32).reshape(())
            for name, value in info.items()
            if is_figure(name) and _is_number(value)
        }

    def own_reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        """As ``reset``, in the environment's own spaces."""
        state, observation = self._call("reset", key)
        return self._form.pack(state, "reset"), observation

    def own_step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, PyTree, jax.Array, jax.Array]:
        """As ``step``, in the environment's own spaces."""
        state, observation, reward, terminated = self._call("step", key, self._form.unpack(state), action)
        reward = _scalar(reward, "reward", ("bool", "integral", "real floating"), "a number")
        terminated = _scalar(terminated, "terminated", ("bool",), "a bool")
        return self._form.pack(state, "step"), observation, reward.astype(jnp.float32), terminated

    def check_first_observations(self) -> None:
        """Raises MisfitError if one of a few lies outside its space. Unlike the other checks, this compiles."""

        def parts(key: jax.Array) -> list[jax.Array]:
            found = list(spaces.parts(self.observation_space, self.own_reset(key)[1], "reset's observation"))
            owners[:] = [(space, name) for space, _, name in found]
            return [array for _, array, _ in found]

        owners: list[tuple[gym.Space, str]] = []
        with in_32_bits():
            arrays = jax.jit(lambda: jax.vmap(parts)(jax.random.split(_any_key(), _STARTS_CHECKED)))()
        for (space, name), array in zip(owners, arrays, strict=True):
            values, low, high = np.broadcast_arrays(np.asarray(array, float), *spaces.bounds(space))
            is_mask = self.spaces.mask and name.startswith(f"reset's observation[{masks.MASK!r}]")
            if is_mask and (odd := ~np.isin(values, (0, 1))).any():
                raise MisfitError(f"{name} has {values[odd][0]:g}, and must have 1 for allowed and 0 for forbidden")
            rounding = 1e-5 * (1 + np.abs(values)) if isinstance(space, Box) else 0
            if (outside := ~((low <= values + rounding) & (values - rounding <= high))).any():
                at = tuple(np.argwhere(outside)[0].tolist())
                raise MisfitError(
                    f"{name}{list(at[1:]) or ''} is {values[at]:g}, outside its space's {low[at]:g} to {high[at]:g}"
                )

    def _call(self, method: str, *arguments: PyTree) -> tuple[PyTree, ...]:
        with _tracing(method):
            results = getattr(self._env, method)(*arguments)
        expected = _RESULTS[method]
        if not isinstance(results, tuple | list) or len(results) != len(expected):
            count = len(results) if isinstance(results, tuple | list) else 1
            raise MisfitError(f"{method} must return {len(expected)} results ({', '.join(expected)}), not {count}")
        if self._unmasked is None:
            return tuple(results)
        state, observation, *rest = results
        with _tracing("action_masks"):
            mask = jnp.hstack([jnp.ravel(each) for each in jax.tree.leaves(self._env.action_masks(state))])  # type: ignore[attr-defined]
        is_dict = isinstance(self._unmasked, Dict) and isinstance(observation, Mapping)
        return state, {**(observation if is_dict else {masks.REST: observation}), masks.MASK: mask}, *rest

    def _translate(self, action: jax.Array) -> jax.Array:
        action = jnp.asarray(action, self.spaces.action_dtype)
        return spaces.translate(self.spaces, self.action_space, action)

    def _flatten(self, observation: PyTree, source: str) -> jax.Array:
        flat = spaces.flatten(self.observation_space, observation, f"{source}'s observation")
        return jnp.asarray(flat, self.spaces.observation_dtype)

    def _any_action(self) -> jax.Array:
        return jnp.zeros(self.spaces.action_shape)

    def _find_form(self) -> StateForm:
        def trace() -> None:
            key, action = _any_key(), self._translate(self._any_action())
            first, observation = self._call("reset", key)
            self._flatten(observation, "reset")  # Before step fails for the same cause, and less clearly.
            found.append(StateForm(first, lambda state: self._call("step", key, state, action)[0]))

        found: list[StateForm] = []
        jax.eval_shape(trace)
        return found[0]

    def _first_step(self, key: jax.Array) -> PyTree:
        # Adding a draw gives the action a batch axis too.
        return self.step(key, self.reset(key)[0], self._any_action() + jax.random.uniform(key))


def _any_key() -> jax.Array:
    return jax.random.key(0, impl="threefry2x32")


def _space(env: DeviceEnv, name: str) -> gym.Space:
    space = getattr(env, name, None)
    if space is None:
        raise MisfitError(f"it has no {name}. Set one of gymnasium.spaces on the class or in its constructor")
    if not isinstance(space, gym.Space):
        raise MisfitError(f"its {name} must be one of gymnasium.spaces, not {space!r}")
    return space


def _is_number(value: object) -> bool:
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return value.shape in ((), (1,)) and any(jnp.issubdtype(value.dtype, kind) for kind in _NUMBERS)
    return isinstance(value, int | float)


def _scalar(value: object, name: str, kinds: tuple[str, ...], wanted: str) -> jax.Array:
    array = spaces.as_array(value, f"step's {name}")
    if array.shape:
        raise MisfitError(f"step's {name} must be a scalar, but has the shape {array.shape}")
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) or not jnp.isdtype(array.dtype, kinds):
        raise MisfitError(f"step's {name} must be {wanted}, not {array.dtype}")
    return array


@contextlib.contextmanager
def _tracing(method: str) -> Iterator[None]:
    """Turns an error in the environment's code into one that names its line."""
    try:
        yield
    except MisfitError:
        raise
    except Exception as error:
        if isinstance(error, jax.errors.TracerBoolConversionError):
            cause = "Python's `if`, `while`, `and`, `or` or `not` is used on an array. Use jnp.where, &, | and ~"
        elif isinstance(error, jax.errors.TracerArrayConversionError):
            cause = "a traced array is given to numpy, or indexes a numpy array. Use jax.numpy"
        else:
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"
        raise MisfitError(f"JAX cannot trace its {method}{_user_code.place_of(error)}: {cause}") from error


@contextlib.contextmanager
def _purely(env: DeviceEnv) -> Iterator[None]:
    """Refuses two side effects that tracing would freeze without a word."""

    def numpy_draws() -> tuple[bytes, int]:
        state = np.random.get_state(legacy=False)["state"]
        return state["key"].tobytes(), state["pos"]

    before = numpy_draws()
    yield
    if numpy_draws() != before:
        raise MisfitError("it draws from numpy.random, which gives one number for ever once compiled. Use the key")
    for name, value in vars(env).items():
        if isinstance(value, jax.core.Tracer):
            raise MisfitError(f"it sets self.{name}, which is lost once compiled. Keep what changes in the state")
