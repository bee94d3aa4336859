"""Replay: one meaning, two stores.

Agents use the protocol in ``store``. ``arrays`` keeps the transitions in the agent's state, and ``frames`` on the
host. The names here are for a user's own loop, and need no JAX.
"""

from accel_opt.rl.replay.host import PrioritizedReplay, Replay
from accel_opt.rl.replay.store import Batch

__all__ = ["Batch", "PrioritizedReplay", "Replay"]
