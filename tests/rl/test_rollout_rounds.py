"""A round of PQN and of IMPALA against networks, targets and gradients that are written here, in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from accel_opt.graph import cpu
from accel_opt.optim.strategies import Single
from accel_opt.rl.agents import make_agent
from accel_opt.rl.agents.agent import Placement, Rollout
from accel_opt.rl.envs.interface import Part, Spaces
from accel_opt.rl.group import Group
from tests.rl.driving import configure, first_plan, make

pytestmark = pytest.mark.device

STEPS, ENVS, GAMMA, LAMBDA, RATE = 5, 4, 0.9, 0.7, 0.1
PARTS = Part("image", (2, 4, 4)), Part("place", (3,)), Part("action_mask", (5,), is_mask=True)
BOARD = Spaces((40,), "float32", ((40, 1.0),), discrete=True, action_size=5, parts=PARTS, factors=(2, 3))
PLAIN = Spaces((3,), "float32", ((3, 1.0),), discrete=True, action_size=2)


def started(options, network, spaces, rng):
    """The agent, and its parameters by name. None of them is left at 0 or 1."""
    sections = {"optimizer": {"learning_rate": RATE, "update_method": "sgd"}}
    options |= {"rollout_steps": STEPS, "gamma": GAMMA}
    agent = make_agent(configure("Counter", options, network, count=ENVS, sections=sections), spaces, Group(None))
    for param in agent.network.get_params():
        param.set_value(rng.normal(0, 0.5, param.get_value().shape).astype(np.float32))
    agent.start(Single(), Placement(on_device=True, replay_on_host=False))
    return agent, {param.name: param.get_value() for param in agent.network.get_params()}


def made_up(rng, observations, finals):
    """A rollout in which episodes terminate and run out of time. It lacks actions, notes and memory."""
    terminated, truncated = np.zeros((2, STEPS, ENVS), bool)
    terminated[[1, 4, 2], [0, 1, 2]] = truncated[[3, 0, 2, 4], [0, 1, 3, 3]] = True
    ended, rewards = terminated | truncated, rng.normal(size=(STEPS, ENVS)).astype(np.float32)
    first, reached = (
        np.vstack([[True, False, False, False], ended[:-1]]),
        np.where(ended[..., None], finals, observations[1:]),
    )
    return Rollout(observations[:-1], first, None, None, rewards, terminated, truncated, reached, None)


def assert_learns(agent, rollout, params, figures):
    plan = first_plan(agent)
    state, logged = agent.learner.jit(agent.learn)(agent.init(), rollout, plan, np.zeros(2, np.uint32))
    agent.commit(state)
    for param in agent.network.get_params():
        np.testing.assert_allclose(param.get_value(), params[param.name], atol=2e-5, err_msg=param.name)
    found = dict(zip(agent.figure_names, np.divide(*logged), strict=True))
    assert {name: found[name] for name in figures} == pytest.approx(figures, rel=1e-3)


def descended(params, loss, batches):
    """The parameters after a step on each batch, and the means of the figures that come with the loss."""
    gradient, figures = jax.jit(jax.grad(loss, has_aux=True)), []
    for batch in batches:
        slopes, own = jax.device_get(gradient(params, batch))
        params, figures = {name: params[name] - RATE * slopes[name] for name in params}, [*figures, own]
    return params, {name: np.mean([own[name] for own in figures]) for name in figures[0]}


def dense(params, name, x):
    return x @ params[f"{name}.W"] + params[f"{name}.b"]


def q_values(params, rows):
    def normed(name, x):
        x = (x - x.mean(axis=-1, keepdims=True)) / jnp.sqrt(x.var(axis=-1, keepdims=True) + 1e-6)
        return jax.nn.relu(x * params[f"{name}.norm.scale"] + params[f"{name}.norm.shift"])

    maps = jax.lax.conv(rows[:, :32].reshape(-1, 2, 4, 4), params["q.image.conv0.W"], (1, 1), "VALID")
    maps = normed("q.image.conv0", maps.transpose(0, 2, 3, 1) + params["q.image.conv0.b"])
    hidden = normed("q.dense0", dense(params, "q.dense0", jnp.hstack([maps.reshape(len(rows), -1), rows[:, 32:]])))
    return dense(params, "q.action", hidden)


@pytest.mark.aesara
def test_pqn_on_an_image_and_a_vector_with_masked_factors(rng):
    options = {"name": "pqn", "q_lambda": LAMBDA, "epochs": 2, "minibatch_size": STEPS * ENVS}
    agent, params = started(options, {"conv": "minatar", "hidden": [6], "activation": "relu"}, BOARD, rng)
    seen = rng.normal(size=(2 * STEPS + 1, ENVS, 40)).astype(np.float32)
    seen[..., 35:] = rng.choice([[1, 0, 0, 1, 1], [0, 1, 1, 0, 0], [1, 1, 1, 0, 1]], size=seen.shape[:2])
    rollout = made_up(rng, seen[STEPS:], seen[:STEPS])
    rows, reached = rollout.observations.reshape(-1, 40), rollout.reached.reshape(-1, 40)
    now, later = (np.where(x[:, 35:], jax.jit(q_values)(params, x), -np.inf) for x in (rows, reached))

    explores = rng.random((len(rows), 1)) < 0.5
    drawn, memory = np.where(explores, rng.integers(99, size=(len(rows), 2)), -1), np.zeros((len(rows), 0), np.float32)
    actions, _, notes = jax.device_get(jax.jit(agent.act)(agent.learner.init(), rows, None, memory, drawn))
    greedy, columns = np.column_stack([now[:, :2].argmax(axis=1), now[:, 2:].argmax(axis=1)]), np.add(actions, [0, 2])
    assert np.take_along_axis(rows[:, 35:], columns, 1).all()
    assert (actions != greedy).any() and not ((actions != greedy) & ~explores).any()

    values = ((later[:, :2].max(axis=1) + later[:, 2:].max(axis=1)) / 2).reshape(STEPS, ENVS)
    returns = rollout.rewards + GAMMA * values * ~rollout.terminated
    for t in reversed(range(STEPS - 1)):
        returns[t] += GAMMA * LAMBDA * ~rollout.first[t + 1] * (returns[t + 1] - values[t])

    def loss(params, returns):
        taken = jnp.take_along_axis(q_values(params, rows), columns, 1).mean(axis=1)
        mean = ((taken - returns) ** 2).mean() / 2
        return mean, {"loss": mean, "q_mean": taken.mean(), "td_error": abs(taken - returns).mean()}

    actions, notes = actions.reshape(STEPS, ENVS, 2), notes.reshape(STEPS, ENVS, 1)
    rollout = rollout._replace(actions=actions, notes=notes, memory=np.zeros((STEPS + 1, ENVS, 0), np.float32))
    assert_learns(agent, rollout, *descended(params, loss, [returns.ravel()] * 2))


def trunk(params, observations, memory):
    if "trunk.gru.input.W" not in params:
        return observations
    xr, xz, xn = jnp.split(dense(params, "trunk.gru.input", observations), 3, axis=-1)
    hr, hz, hn = jnp.split(dense(params, "trunk.gru.hidden", memory), 3, axis=-1)
    return (1 - jax.nn.sigmoid(xz + hz)) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn) + jax.nn.sigmoid(
        xz + hz
    ) * memory


@pytest.mark.graphless
@pytest.mark.parametrize(("recurrent", "minibatches"), [("none", 1), ("gru", 2)])
def test_impala_on_what_another_policy_played(rng, recurrent, minibatches):
    import rlax

    options = {"name": "impala", "gae_lambda": LAMBDA, "minibatches": minibatches, "rho_clip": 1.5}
    network = {"hidden": [], "shared": True, "recurrent": recurrent, "recurrent_size": 3}
    agent, params = started(options, network, PLAIN, rng)
    seen = rng.normal(size=(2 * STEPS + 1, ENVS, 3)).astype(np.float32)
    rollout = made_up(rng, seen[STEPS:], seen[:STEPS])._replace(
        actions=rng.integers(2, size=(STEPS, ENVS), dtype=np.int32),
        notes=np.log(rng.uniform(0.1, 0.9, (STEPS, ENVS, 1)), dtype=np.float32),
        memory=rng.normal(size=(STEPS + 1, ENVS, agent.memory_size)).astype(np.float32),
    )

    def loss(params, part):
        def step(memory, given):
            features = trunk(params, given[0], memory * ~given[1][:, None])
            return (features if agent.memory_size else memory), features

        features = jax.lax.scan(step, part.memory[0], (part.observations, part.first))[1]
        values, later = (dense(params, "value", x)[..., 0] for x in (features, trunk(params, part.reached, features)))
        policy = jax.nn.log_softmax(dense(params, "policy", features))
        log_probs = jnp.take_along_axis(policy, part.actions[..., None], 2)[..., 0]
        ratios, entropy = jnp.exp(log_probs - part.notes[..., 0]), -(jnp.exp(policy) * policy).sum(axis=2).mean()
        paid, discounts = part.rewards + GAMMA * later * part.truncated, GAMMA * ~(part.terminated | part.truncated)
        vtrace = jax.vmap(lambda *columns: rlax.vtrace_td_error_and_advantage(*columns, LAMBDA, 1.5, 1.5), 1, 1)
        errors, advantages, _ = jax.lax.stop_gradient(vtrace(values, later, paid, discounts, ratios))
        returns = jax.lax.stop_gradient(values + errors)
        mean = (-advantages * log_probs + 0.5 * (values - returns) ** 2 / 2).mean() - 0.01 * entropy
        figures = {"approx_kl": (ratios - 1 - jnp.log(ratios)).mean(), "entropy": entropy, "loss": mean}
        return mean, figures | {"explained_variance": jnp.maximum(1 - errors.var() / returns.var(), -1)}

    parts = map(Rollout, *(np.split(column, minibatches, axis=1) for column in rollout))
    assert_learns(agent, rollout, *descended(params, loss, parts))


@pytest.mark.graphless
@pytest.mark.parametrize("options", [{"name": "pqn"}, {"name": "impala", "minibatches": 2}], ids=["pqn", "impala"])
def test_a_gpus_round_has_no_branch_and_no_loop_of_unknown_length(options, monkeypatch):
    monkeypatch.setattr(cpu, "in_use", lambda: False)
    driver = make("Ledge", options, {"hidden": []}, on_device=True)
    program = str(driver._rounds.trace(*driver.arguments(np.bool_(True), *driver._plans(0, 1))).jaxpr)
    assert "scan[" in program and "cond[" not in program and "while[" not in program
