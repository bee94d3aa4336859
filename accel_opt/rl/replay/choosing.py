"""Which store an agent's replay goes to, and whether there is room for it."""

from typing import Any

from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.memory import require_memory
from accel_opt.rl.replay.arrays import ArrayStore
from accel_opt.rl.replay.frames import FrameStore
from accel_opt.rl.replay.store import Store
from accel_opt.rl.settings import AgentSettings
from accel_opt.rl.settings.replay import ReplaySettings
from accel_opt.sync import world


def suits_the_host(spaces: Spaces) -> bool:
    """The host keeps each frame once, where the state would keep two whole observations for each step."""
    return spaces.stacked or any(
        len(shape) >= 3 for shape in (spaces.observation_shape, *(p.shape for p in spaces.parts))
    )


def make_store(settings: AgentSettings, spaces: Spaces, n_envs: int, round_length: int, *, on_host: bool) -> Store[Any]:
    agent, count = settings.agent, settings.env.count
    assert isinstance(agent, ReplaySettings)
    capacity = agent.replay_size * n_envs // count
    options: dict[str, Any] = {
        "observation_shape": spaces.observation_shape,
        "dtype": spaces.observation_dtype,
        "action_shape": spaces.action_shape,
        "action_dtype": spaces.action_dtype,
        "n_envs": n_envs,
        "n_step": agent.n_step,
        "gamma": agent.gamma,
        "alpha": agent.priority_alpha if agent.prioritized else None,
    }
    store: Store[Any]
    if on_host:
        store = FrameStore(capacity=capacity, stacked=spaces.stacked, **options)
    else:
        # It is allocated whole, so it is no longer than the run. It then never wraps, and can grow with the run.
        longest = settings.total_steps // count + round_length + 2 * (agent.n_step + 1)
        store = ArrayStore(capacity=min(capacity, longest * n_envs), **options)
    require_memory(
        store.bytes_needed(settings.total_steps) * world().local_size, "The replay", "Lower agent.replay_size."
    )
    return store
