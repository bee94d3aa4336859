"""PQN (Gallici et al. 2025): Q(λ) on fresh rollouts. Layer norm takes the place of a replay and a target network."""

import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt import nn
from accel_opt.graph import T
from accel_opt.graph.library import Variable
from accel_opt.optim.optimizers import A2cOptimizer
from accel_opt.optim.state import LearnerState
from accel_opt.optim.strategies.engine import Strategy
from accel_opt.rl import choices, exploration, keys, losses
from accel_opt.rl.activations import ACTIVATIONS
from accel_opt.rl.agents.agent import Acted, Chosen, Placement, Plan, Rollout
from accel_opt.rl.agents.rollout_agent import RolloutAgent, RolloutState, ends, flat, reached_values
from accel_opt.rl.encoder import Encoder
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.group import Group
from accel_opt.rl.minibatches import Minibatches, shuffled, valid_mean
from accel_opt.rl.normalization import ObservationNormalizer
from accel_opt.rl.settings import AgentSettings, NetworkSettings
from accel_opt.rl.settings.pqn import PqnSettings


def _norm(size: int, name: str) -> nn.LayerNorm:
    return nn.LayerNorm(size, epsilon=1e-6, name=name)


class NormedQNetwork(nn.Layer):
    """Each convolution and each hidden layer has a layer norm before its activation."""

    def __init__(
        self,
        spaces: Spaces,
        settings: NetworkSettings,
        normalizer: ObservationNormalizer | None,
        rng: np.random.Generator,
    ) -> None:
        super().__init__("q")
        self.encoder = Encoder("q", spaces, settings, normalizer, rng, None, norm=_norm)
        sizes, self._activation = [self.encoder.size, *settings.hidden], ACTIVATIONS[settings.activation]
        self.hidden = [
            (nn.Dense(n_in, n_out, rng=rng, name=f"q.dense{n}"), _norm(n_out, f"q.dense{n}.norm"))
            for n, (n_in, n_out) in enumerate(itertools.pairwise(sizes))
        ]
        self.head = nn.Dense(sizes[-1], spaces.action_size, rng=rng, name="q.action")

    def __call__(self, observations: Variable) -> Variable:
        x = self.encoder(observations)
        for dense, norm in self.hidden:
            x = self._activation(norm(dense(x)))
        return self.head(x)


class Batch(NamedTuple):
    """The loss's inputs, with a row for each step."""

    observations: jax.Array
    actions: jax.Array
    returns: jax.Array
    valid: jax.Array


class Pqn(RolloutAgent):
    options: PqnSettings
    network: NormedQNetwork
    #: The value of the best action.
    notes_size = 1
    logged = ("epsilon",)

    def __init__(self, settings: AgentSettings, spaces: Spaces, group: Group) -> None:
        super().__init__(settings, spaces, group)
        options = self.options
        if not spaces.discrete:
            raise ValueError(
                f"pqn needs discrete actions, and those of {settings.env.id} are continuous. Use sac, td3 or ppo."
            )
        self.round_length = options.rollout_steps
        self.network = NormedQNetwork(spaces, settings.network, self.normalizer, self.network_rng)
        self._per_epoch = math.ceil(settings.env.count * self.round_length / options.minibatch_size)

    # The graphs

    def _best_graph(self, observations: Variable) -> list[Variable]:
        """The best of the allowed actions, and its value."""
        values = self.network(observations)
        action = choices.best(self.spaces, values, observations)
        return [action, choices.value_of(self.spaces, values, action)]

    def policy(self, observations: Variable, noise: Variable, memory: Variable, first: Variable) -> Chosen:
        return Chosen(self._best_graph(observations)[0], memory)

    def _loss_graph(self) -> tuple[list[Variable], Variable, Variable]:
        """The inputs, in the order of ``Batch``; the mean loss over the valid steps; and their mean Q and |δ|."""
        inputs = [self.observations_input(), self.actions_input(), T.fvector("returns"), T.fvector("valid")]
        observations, actions, returns, valid = inputs
        taken = choices.value_of(self.spaces, self.network(observations), actions)
        errors, mean = returns - taken, functools.partial(valid_mean, valid)
        return inputs, mean(errors**2 / 2), T.stack([mean(taken), mean(abs(errors))])

    def start(self, strategy: Strategy, placement: Placement) -> None:
        inputs, loss, figures = self._loss_graph()
        optimizer = A2cOptimizer(**self.optimizer_options(strategy))
        optimizer.initialize(inputs, loss, None, self.network, outputs=figures)
        self.use_optimizer(optimizer)
        self._best = self.learner.function([seen := self.observations_input()], self._best_graph(seen))
        self._minibatches = self.learner.jit(self._trace_minibatches)

    @property
    def round_updates(self) -> int:
        return self.options.epochs * self._per_epoch

    @property
    def figure_names(self) -> list[str]:
        return [*super().figure_names, "q_mean", "td_error"]

    # A round

    def plan(self, steps: np.ndarray, own_steps: np.ndarray) -> Plan:
        return super().plan(steps, own_steps) | {"epsilon": exploration.epsilon(self.options, steps)}

    def noise(self, key: jax.Array, plan: Plan) -> jax.Array:
        bits = jax.random.bits(key, (self.round_length, 1 + exploration.width(self.spaces)), np.uint32)
        return exploration.draws(self.spaces, bits, plan["epsilon"])

    def act(
        self, learner: LearnerState, observations: jax.Array, first: jax.Array, memory: jax.Array, noise: jax.Array
    ) -> Acted:
        _, (greedy, values) = self._best(learner, observations)
        return Acted(exploration.actions(self.spaces, greedy, noise, observations), memory, values[:, None])

    def _learn(
        self, state: RolloutState, rollout: Rollout, plan: Plan, key: jax.Array
    ) -> tuple[RolloutState, jax.Array]:
        return self._update(state, self._minibatches(state.learner, rollout, plan, key), plan)

    def _trace_minibatches(self, learner: LearnerState, rollout: Rollout, plan: Plan, key: jax.Array) -> Minibatches:
        """The returns are worked out once, and stay as they are through the epochs."""
        next_values = reached_values(rollout, rollout.notes[..., 0], lambda seen, _: self._best(learner, seen)[1][1])
        returns = losses.lambda_returns(rollout.rewards, next_values, *ends(rollout), plan["gamma"], plan["q_lambda"])
        batch = Batch(*map(flat, (rollout.observations, rollout.actions, returns, jnp.ones_like(returns))))
        return shuffled(batch, keys.typed(key), self.options.epochs, self._per_epoch)
