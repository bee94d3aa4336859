"""The updates of SAC and TD3 as their papers give them, by jax.grad and optax, on parameters by name."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from accel_opt.rl.replay.store import Batch

ROWS, UPDATES, RATE, CRITIC_RATE, TAU = 7, 4, 0.02, 0.03, 0.25
OPTIONS = {"batch_size": ROWS, "updates": UPDATES, "tau": TAU, "critic_learning_rate": CRITIC_RATE}
AGENTS = {
    "sac": OPTIONS | {"name": "sac", "temperature": 0.5},
    "td3": OPTIONS | {"name": "td3", "target_noise": 0.7, "target_noise_clip": 0.9},
}
#: Its epsilon is large, so that a gradient's scale shows in the step.
ADAM = {"learning_rate": RATE, "update_method_args": {"epsilon": 0.1, "epsilon_after_correction": True}}


def data():
    """Minibatches for `Drift`, some of whose steps terminate; and the noise for next actions and for the actor's."""
    rng, shape = np.random.default_rng(0), (UPDATES, ROWS)
    before, after = 2 * rng.standard_normal((2, *shape, 3), np.float32)
    actions, rewards = np.tanh(rng.standard_normal((*shape, 2), np.float32)), rng.standard_normal(shape, np.float32)
    discounts, weights = np.float32(0.9) * (rng.random(shape) < 0.7), rng.random(shape, np.float32)
    noise = rng.standard_normal((UPDATES, 2, ROWS, 2), np.float32)
    return Batch(before, actions, rewards, discounts, after, weights, None), noise


def network(params, name, x):
    hidden = jnp.tanh(x @ params[f"{name}.dense0.W"] + params[f"{name}.dense0.b"])
    return hidden @ params[f"{name}.head.W"] + params[f"{name}.head.b"]


def values(params, observations, actions):
    return jnp.hstack([network(params, f"critic{n}", jnp.hstack([observations, actions])) for n in (1, 2)])


def squashed(params, observations, noise):
    mean, log_std = jnp.split(network(params, "actor", observations), 2, axis=1)
    std = jnp.exp(jnp.clip(log_std, -20, 2))
    drawn = mean + std * noise
    return jnp.tanh(drawn), (jax.scipy.stats.norm.logpdf(drawn, mean, std) + 2 * jnp.log(jnp.cosh(drawn))).sum(axis=1)


@functools.partial(jax.jit, static_argnums=0)
def updated(name, params, noise):
    """The parameters and their targets after the updates on `data`, and each figure's values with the priorities."""
    reference = _Reference(name, params, noise)
    return reference.params, reference.targets, reference.log


class _Reference:
    def __init__(self, name, params, noise):
        self.params, self.targets, self.log, self._states = dict(params), dict(params), {}, {}
        for number in range(UPDATES):
            batch = jax.tree.map(lambda column, number=number: column[number], data()[0])
            getattr(self, name)(number, batch, *noise[number])

    def note(self, **figures):
        for name, value in figures.items():
            self.log.setdefault(name, []).append(value)

    def descend(self, name, loss):
        own = {key: value for key, value in self.params.items() if key.startswith(name)}
        value, grads = jax.value_and_grad(lambda own: loss(self.params | own))(own)
        adam = optax.adam(CRITIC_RATE if name == "critic" else RATE, eps=0.1)
        steps, self._states[name] = adam.update(grads, self._states.get(name) or adam.init(own))
        self.params = self.params | optax.apply_updates(own, steps)
        if name != "temperature":
            self.note(**{f"{name}_loss": value, f"{name}_grad_norm": optax.tree.norm(grads)})

    def fit_critics(self, batch, next_values, factor):
        def errors(params):
            return values(params, batch.observations, batch.actions) - targets[:, None]

        targets = batch.rewards + batch.discounts * next_values
        now = errors(self.params)
        self.note(priorities=abs(now).mean(axis=1), q_mean=now.mean() + targets.mean())
        self.descend("critic", lambda params: factor * (batch.weights[:, None] * errors(params) ** 2).mean(0).sum())

    def sac(self, number, batch, next_noise, noise):
        def actor_loss(params):
            actions, log_probs = squashed(params, batch.observations, noise)
            return (alpha * log_probs - values(params, batch.observations, actions).min(axis=1)).mean()

        alpha = jnp.exp(self.params["temperature.log"][0])
        log_prob = squashed(self.params, batch.observations, noise)[1].mean()
        self.note(entropy=-log_prob, temperature=alpha)
        self.descend("temperature", lambda params: -params["temperature.log"][0] * (log_prob - 2))
        actions, log_probs = squashed(self.params, batch.next_observations, next_noise)
        self.fit_critics(batch, values(self.targets, batch.next_observations, actions).min(1) - alpha * log_probs, 0.5)
        self.descend("actor", actor_loss)
        self.targets = optax.incremental_update(self.params, self.targets, TAU)

    def td3(self, number, batch, next_noise, _):
        def actor_loss(params):
            actions = jnp.tanh(network(params, "actor", batch.observations))
            return -values(params, batch.observations, actions)[:, 0].mean()

        actions = jnp.tanh(network(self.targets, "actor", batch.next_observations))
        actions = jnp.clip(actions + jnp.clip(0.7 * next_noise, -0.9, 0.9), -1, 1)
        self.fit_critics(batch, values(self.targets, batch.next_observations, actions).min(axis=1), 1)
        if number % 2:
            self.descend("actor", actor_loss)
            self.targets = optax.incremental_update(self.params, self.targets, TAU)
