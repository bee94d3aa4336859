"""The actor-learner driver: a thread plays the next rollout while the learner works on the last."""

import concurrent.futures
import threading

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.optim.state import LearnerState, Unsent
from accel_opt.rl.agents.agent import Agent
from accel_opt.rl.drivers.driver import Chunk
from accel_opt.rl.drivers.host import Acting, HostDriver, Round
from accel_opt.rl.sampler import Sampler
from accel_opt.rl.state import State, inside, nested
from accel_opt.sync import timing


class ActorLearnerDriver(HostDriver):
    """Rollout k is played by the parameters from before update k − 1, and rollout 0 by the first.

    A rollout that was played ahead counts only once its round begins, and that is also when its error is raised. A
    checkpoint has the environments from before it and the parameters that played it, so a resumed run plays it again.
    Playing early or late thus changes no bit. The actor meets no other rank, and is idle between rounds.
    """

    #: What plays the rollout that is next learned from.
    _lagging: LearnerState

    def __init__(self, agent: Agent, start: int, sampler: Sampler) -> None:
        super().__init__(agent, start, sampler)
        self._actor = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="accel-opt actor")
        self._ahead: tuple[Round, concurrent.futures.Future[Acting]] | None = None
        self._called_off, self._has_learned = threading.Event(), False
        self._copy = jax.jit(lambda learner: jax.tree.map(jnp.copy, learner))

    def _for_acting(self) -> LearnerState:
        """A copy, as the learner's own arrays are used up by its next update."""
        return self._copy(self.state.learner._replace(rule={}, unsent=Unsent(), norms=None))

    def _started(self, steps: int, own_steps: int) -> tuple[Round, concurrent.futures.Future[Acting]]:
        planned = self._round(steps, own_steps)
        return planned, self._actor.submit(self._play, self._lagging, planned.noise, self._go_on)

    def _go_on(self, activity: str) -> None:
        if self._called_off.is_set():
            raise concurrent.futures.CancelledError

    def run(self, steps: int, rounds: int) -> Chunk:
        assert rounds == 1
        (planned, acting), self._ahead = self._ahead or self._started(steps, self.own_steps), None
        try:
            with timing.Activity("environment"):
                rollout = self._rollout(steps, acting.result)
            self._lagging, later = self._for_acting(), self.steps_per_round
            # The first update is traced, which is Python: it must not meet an environment's generators or folder.
            if self._has_learned and steps + later < self.agent.settings.total_steps:
                _, acting = self._ahead = self._started(steps + later, self.own_steps + later)
            chunk, self._has_learned = self._learned(rollout, planned), True
            with timing.Activity("environment"):
                acting.exception()
        except BaseException:
            self._called_off.set()
            concurrent.futures.wait([acting])
            raise
        return chunk

    def close(self) -> None:
        self._called_off.set()
        self._actor.shutdown()
        super().close()

    def common_state(self) -> State:
        return super().common_state() | nested("lagging", jax.tree.map(np.array, _by_name(self._lagging)))

    def _take_common(self, common: State) -> None:
        """A run that had no lag so far starts as a new one does."""
        present, saved = self._for_acting(), inside("lagging", common)
        leaves = [jnp.array(saved.get(name, leaf), leaf.dtype) for name, leaf in _by_name(present).items()]
        self._lagging, self._ahead = jax.tree.unflatten(jax.tree.structure(present), leaves), None


def _by_name(learner: LearnerState) -> dict[str, jax.Array]:
    return {jax.tree_util.keystr(path).lstrip("."): leaf for path, leaf in jax.tree.leaves_with_path(learner)}
