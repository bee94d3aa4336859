"""SAC and TD3 against their formulas, and on environments whose right answers are known."""

import jax
import numpy as np
import pytest

from accel_opt import NonFiniteError
from accel_opt.graph import compile_function
from accel_opt.rl import keys
from accel_opt.rl.agents import idle_agent
from tests.rl.driving import configure, figures, first_plan, make, run, train
from tests.rl.test_drivers import as_on_a_gpu
from tests.rl.twin_reference import ADAM, AGENTS, data, updated

ENVS, KEY = "tests.rl.continuous_envs:", np.uint32([1, 2])


def by_name(agent):
    return {param.name: param.get_value() for param in agent.parameters()}


@pytest.fixture(scope="module", params=AGENTS)
def agent(request):
    return make(f"{ENVS}Drift", AGENTS[request.param], {"hidden": [5]}, sections={"optimizer": ADAM}).agent


def burst(agent, state, batch):
    plan = first_plan(agent)
    return agent.burst(state._replace(replay=None), batch, plan, np.int32(0), KEY)


def test_a_burst_of_updates_equals_jax_grad_and_optax(agent):
    (batch, like), start = data(), by_name(agent)
    params, targets, log = updated(agent.options.name, start, jax.random.normal(keys.typed(KEY), like.shape))
    state, priorities, (totals, terms) = burst(agent, agent.init(), batch)
    np.testing.assert_allclose(priorities, log.pop("priorities"), atol=1e-5)
    assert dict(zip(agent.figure_names, terms.tolist(), strict=True)) == {k: len(v) for k, v in log.items()}
    np.testing.assert_allclose(totals, [np.sum(log[name]) for name in agent.figure_names], rtol=1e-4, atol=1e-5)
    for name, network in zip(("learner", "critic", "temperature"), agent.networks, strict=False):
        names = [param.name for param in network.get_params()]
        trees = start, params, targets
        before, after, target = (np.hstack([tree[key].ravel() for key in names]) for tree in trees)
        assert abs(after - before).max() > 0.01
        np.testing.assert_allclose(getattr(state, name).params, after, atol=1e-5)
        if name in agent.followed:
            np.testing.assert_allclose(state.targets[name], target, atol=1e-5)


@pytest.mark.graphless
def test_skipped_steps_are_counted_and_a_critics_fault_stops_every_learner(agent):
    batch, state, counts = data()[0], agent.init(), []
    for _ in range(4):
        actor = np.array(state.learner.params)
        state = burst(agent, state, batch._replace(rewards=batch.rewards * np.nan))[0]
        counts.append(list(map(int, agent.learners.counts(state))))
    assert counts == [[0, 4], [0, 8], [0, 10], [0, 10]]
    np.testing.assert_array_equal(state.learner.params, actor)
    with pytest.raises(NonFiniteError, match="For the critic: 10 gradients in a row"):
        agent.learners.check(state, int(state.learner.fault), 0, 10)


@pytest.mark.graphless
def test_actions_are_uniform_until_learning_starts_and_then_follow_the_policy(agent):
    noise = jax.vmap(agent.noise, (0, None))
    state, nothing, draws = agent.init(), np.zeros((4000, 0), np.float32), jax.random.split(jax.random.key(0), 4000)
    plans = agent.plan(*[np.array([999, 1000])] * 2)
    random, later = (
        np.array(
            agent.act(
                state.learner, np.zeros((4000, 3)), None, nothing, noise(draws, first_plan(agent) | {"random": x})[:, 0]
            )[0]
        )
        for x in plans["random"]
    )
    np.testing.assert_allclose(np.quantile(random, [0, 0.25, 0.75, 1]), [-1, -0.5, 0.5, 1], atol=0.03)
    params = by_name(agent)
    outputs = np.tanh(params["actor.dense0.b"]) @ params["actor.head.W"] + params["actor.head.b"]
    if agent.options.name == "sac":
        standard = (np.arctanh(later) - outputs[:2]) / np.exp(outputs[2:])
    else:
        standard = (later - np.tanh(outputs)) / 0.1
    np.testing.assert_allclose(np.quantile(standard, [0.023, 0.5, 0.841]), [-2, 0, 1], atol=0.1)


def test_sacs_density_holds_where_tanh_rounds_to_one_and_its_deviation_is_bounded():
    agent = idle_agent(configure(f"{ENVS}Drift", {"name": "sac"}))
    agent.network.layers.head.W.set_value(np.zeros((16, 4), np.float32))
    agent.network.layers.head.b.set_value(np.float32([60, -60, 9, -50]))
    inputs = agent.policy_inputs()[:2]
    actions, log_probs = compile_function(inputs, list(agent.sample(*inputs)))([[0, 0, 0]], [[0, 0]])
    # Without LLVM's optimizations, as in these tests, JAX 0.7.1's tanh ends three floats short of 1.
    np.testing.assert_array_max_ulp(actions, np.float32([[1, -1]]), 3)
    assert log_probs[0] == pytest.approx(-2 + 20 - np.log(2 * np.pi) + 4 * np.log(np.cosh(60)))


@pytest.mark.graphless
@pytest.mark.parametrize(
    ("options", "on_device"),
    [({"name": "sac", "temperature": 1e-9, "learn_temperature": False}, False), ({"name": "td3"}, True)],
    ids=["sac", "td3"],
)
def test_a_time_limit_bootstraps_from_the_final_observation(options, on_device):
    """The target critics have V(0) = 100 and V(3) = 5, and the critics give 0. So the priorities are the targets."""
    options = options | {"gamma": 0.9, "batch_size": 40}
    network = {"hidden": [1], "activation": "relu"}
    driver = make(f"{ENVS}Counter", options, network, on_device=on_device, kwargs={"truncate": True})
    agent = driver.agent
    run(driver, 7)
    batch = agent.replay.sample(driver.state.replay, KEY, (1, 40), 1.0)
    state, target = agent.init(), np.float32([1, 0, 0, -95 / 3, 100] * 2)
    state = state._replace(critic=state.critic._replace(params=0 * target), targets=state.targets | {"critic": target})
    priorities, places = np.ravel(burst(agent, state, batch)[1]), np.ravel(batch.observations).astype(int)
    assert set(places) == {0, 1, 2}
    np.testing.assert_allclose(priorities, np.take([62.5, 34, 5.5], places), atol=1e-3)


@pytest.mark.device
@pytest.mark.graphless
def test_both_drivers_and_a_gpus_rounds_make_the_same_updates(monkeypatch):
    """A round has two or three bursts of three updates, so the actor's turn moves about."""
    options = {"name": "td3", "learning_starts": 24, "train_every": 3, "updates": 3, "batch_size": 8, "n_step": 2}
    optimizer = {"learning_rate": 0.02, "update_method": "sgd", "statistics": True}
    results = []
    for on_device in (False, True):
        as_on_a_gpu(monkeypatch, not on_device)
        extra = {"on_device": on_device, "sections": {"optimizer": optimizer}, "normalize_observations": True}
        driver = make(f"{ENVS}Drift", options, {"hidden": [4]}, **extra)
        results.append((figures(run(driver, 9)), driver.state))
    log, state = results[0]
    assert (int(state.critic.steps), int(state.learner.steps)) == (57, 29)
    assert (log["grad_norm/critic2.head.W"][1].sum(), log["actor_loss"][1].sum()) == (57, 29)
    for learner in (state.learner, state.critic):
        np.testing.assert_array_equal(*learner.shared.values(), [state.observations.mean, state.observations.deviation])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5), *results)


@pytest.mark.graphless
@pytest.mark.parametrize(
    ("env", "options", "network", "on_device"),
    [
        ("Beacon", {"name": "td3", "prioritized": True}, {"conv": "minatar"}, False),
        ("Signpost", {"name": "sac", "temperature": 0.1}, {"builder": f"{ENVS}Reader"}, True),
    ],
    ids=["pixels in the host's replay", "a user's layer on a Dict"],
)
def test_it_learns_actions_within_the_environments_bounds(env, options, network, on_device):
    """The critics learn faster than the actor, which would else run to a bound, where tanh has no slope."""
    options = options | {"critic_learning_rate": 0.02}
    options |= {"learning_starts": 160, "batch_size": 32, "train_every": 8, "updates": 4}
    network = network | {"hidden": [32], "activation": "relu"}
    driver = make(ENVS + env, options, network, on_device=on_device, steps=2000, rate=0.002)
    assert driver.agent.traceable == on_device and train(driver) > 0.8
