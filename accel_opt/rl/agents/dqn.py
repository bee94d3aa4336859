"""DQN and its family. Double, dueling, n-step, prioritized, categorical and noisy are options that combine freely."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from accel_opt import schedules
from accel_opt.graph import T, compile_function
from accel_opt.graph.library import Variable
from accel_opt.optim.optimizers import DqnOptimizer
from accel_opt.rl import losses
from accel_opt.rl.agents.agent import Agent
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.memory import require_memory
from accel_opt.rl.networks import QNetwork, input_variable
from accel_opt.rl.periods import periods_passed
from accel_opt.rl.replay import PrioritizedReplay, Replay
from accel_opt.rl.sampler import Policy, Sampler
from accel_opt.rl.settings import AgentSettings, DqnSettings
from accel_opt.rl.state import State, inside, nested
from accel_opt.rl.team import Stream, Team
from accel_opt.sync import timing, world


class Dqn(Agent):
    network: QNetwork
    optimizer: DqnOptimizer

    def __init__(self, settings: AgentSettings, spaces: Spaces, team: Team) -> None:
        super().__init__(settings, spaces, team)
        assert isinstance(settings.agent, DqnSettings)
        self.options = options = settings.agent
        if not spaces.discrete:
            raise ValueError(
                f"dqn needs discrete actions, and those of {settings.env.id} are continuous. Use ppo or a2c."
            )
        self.round_length = max(1, options.train_every // settings.env.count)
        self.network, self.target = (
            QNetwork(spaces, settings.network, self.normalizer, options, self.network_rng) for _ in range(2)
        )
        self._epsilon = schedules.linear(
            steps=options.epsilon_steps, start=options.epsilon_start, end=options.epsilon_end
        )
        self._beta = schedules.linear(steps=settings.total_steps, start=options.priority_beta, end=1)
        self._rng = self.rng(Stream.ACTING)
        self._batch_size = len(team.share(options.batch_size))
        #: The team's steps. Every rank counts the same, so all start learning and copy the target together.
        self._steps = 0
        self.target_copies = 0

    def start(self, strategy: Any) -> None:
        options = self.options
        self.replay = self._make_replay()
        noise = self.graph_stream(Stream.NOISE) if options.noisy else None
        before, after = self._observations("observations"), self._observations("next_observations")
        actions, rewards = T.ivector("actions"), T.fvector("rewards")
        discounts, weights = T.fvector("discounts"), T.fvector("weights")
        _, predicted = self.network(before, noise)
        next_values, next_predicted = self.target(after, noise)
        best = T.argmax(self.network(after, noise)[0] if options.double else next_values, axis=1)
        transition = (predicted, actions, rewards, discounts, next_predicted, best)
        if self.network.atoms is None:
            each, priorities = losses.q_learning(*transition, options.huber)
        else:
            each, priorities = losses.categorical_q_learning(*transition, self.network.atoms)

        scale_conv = options.dueling and bool(self.network.encoder.convs)
        self.optimizer = DqnOptimizer(scale_conv_grads=scale_conv, **self.optimizer_options(strategy))
        inputs = [before, actions, rewards, discounts, after, weights]
        self.optimizer.initialize(inputs, T.mean(weights * each), self.network, priorities, lr_mult=self._lr_mult)
        pairs = zip(self.target.get_params(), self.network.get_params(), strict=True)
        self._copy_to_target = compile_function([], updates=pairs, log_name="copy_to_target")
        self._copy_to_target()
        self._act = self._compile_acting(noise)

    def _make_replay(self) -> Replay:
        options, spaces = self.options, self.spaces
        kind = functools.partial(PrioritizedReplay, alpha=options.priority_alpha) if options.prioritized else Replay
        layout: dict[str, Any] = {"dtype": spaces.observation_dtype, "stacked": spaces.stacked}
        capacity = options.replay_size * self.n_envs // self.settings.env.count
        # Pages that are never written cost nothing, and an episode takes a few frames more than its steps.
        used = min(capacity, 2 * self.settings.total_steps)
        needed = PrioritizedReplay.bytes_needed(used, spaces.observation_shape, **layout) * world().local_size
        require_memory(needed, "The replay", "Lower agent.replay_size.")
        rng = self.rng(Stream.LEARNING)
        return kind(
            capacity,
            spaces.observation_shape,
            n_envs=self.n_envs,
            n_step=options.n_step,
            gamma=options.gamma,
            seed=rng,
            **layout,
        )

    def _observations(self, name: str) -> Variable:
        return input_variable(name, self.spaces.observation_dtype, 1 + len(self.spaces.observation_shape))

    def _compile_acting(self, noise: Any) -> Callable[..., np.ndarray]:
        observations = self._observations("observations")
        return compile_function([observations], T.argmax(self.network(observations, noise)[0], axis=1), log_name="act")

    def _round(self, sampler: Sampler, steps: int) -> dict[str, float]:
        options, shape, n_actions = self.options, (self.round_length, self.n_envs), self.spaces.action_size
        epsilon = 1.0 if self._steps < options.learning_starts else 0.0 if options.noisy else self._epsilon(steps)
        # One draw serves twice: given that it is below epsilon, it is uniform below epsilon.
        draws = self._rng.random(shape)

        def policy(t: int, rows: slice, observations: np.ndarray, first: np.ndarray) -> np.ndarray:
            own = draws[t, rows].tolist()
            if min(own) >= epsilon:
                return self._act(observations)
            random = (draws[t, rows] / epsilon * n_actions).clip(max=n_actions - 1).astype(np.int32)
            return random if max(own) < epsilon else np.where(draws[t, rows] < epsilon, random, self._act(observations))

        rollout = sampler.collect(policy, self.round_length)
        for t in range(self.round_length):
            ends = rollout.terminated[t], rollout.truncated[t]
            self.replay.add(rollout.observations[t], rollout.actions[t], rollout.rewards[t], *ends, rollout.reached(t))
        if self.normalizer:
            self.normalizer.update(rollout.observations[:-1])

        before, self._steps = self._steps, self._steps + self.round_length * self.settings.env.count
        if periods_passed(before, self._steps, options.target_period):
            self._copy_to_target()
            self.target_copies += 1
        bursts = periods_passed(before, self._steps, options.train_every)
        if bursts and self._steps >= max(options.learning_starts, options.n_step * self.settings.env.count):
            with timing.Activity("gradient"):
                return {"epsilon": epsilon, "loss": self._learn(bursts * options.updates, steps)}
        return {"epsilon": epsilon}

    def _learn(self, updates: int, steps: int) -> float:
        replay, size = self.replay, (updates, self._batch_size)
        prioritized = isinstance(replay, PrioritizedReplay)
        batch = replay.sample(size, **{"beta": self._beta(steps)} if prioritized else {})
        priorities, losses = self.optimizer.optimize_many(batch[:-1])
        if isinstance(replay, PrioritizedReplay):
            replay.update_priorities(batch.indices, priorities)
        return sum(losses.tolist()) / updates

    def greedy_policy(self, n_envs: int) -> Policy:
        act = self._compile_acting(None)
        return lambda t, rows, observations, first: act(observations)

    def state_dict(self) -> State:
        target = {str(position): param.get_value() for position, param in enumerate(self.target.get_params())}
        return super().state_dict() | nested("target", target)

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._copy_to_target()  # For the state of a standalone server, which has no target network.
        for position, value in inside("target", state).items():
            self.target.get_params()[int(position)].set_value(value)

    def env_state(self, env: int) -> State:
        # The count goes with the replay: without one, as under async, the agent must warm up again.
        return nested("replay", self.replay._env_state(env)) | {"team_steps": self._steps}

    def load_env_state(self, env: int, state: State) -> None:
        self.replay._load_env_state(env, inside("replay", state))
        self._steps = state["team_steps"]

    def cut_short(self, env: int) -> None:
        self.replay._cut_short(env)
