"""optax's transformations as the update_method, against optax's own loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import accel_opt as ao
from tests.optim.problems import Regression, batches, flat, linear

pytestmark = pytest.mark.device
NAMES = ("w1", "b1", "w2", "b2")
# Between them they keep a random key, bfloat16, integers, an infinity and a copy of the parameters, and need the loss.
STATEFUL = optax.chain(
    optax.add_noise(0.01, 0.5, jax.random.key(3)),
    optax.contrib.schedule_free(optax.adam(0.02, mu_dtype=jnp.bfloat16), 0.02),
    optax.contrib.reduce_on_plateau(0.9, patience=1, accumulation_size=4),
)
BY_NAME = optax.multi_transform(
    {"w": optax.adafactor(0.02, min_dim_size_to_factor=2), "b": optax.set_to_zero()}, {name: name[0] for name in NAMES}
)
BY_POSITION = optax.MultiSteps(optax.adamw(0.02, weight_decay=0.5, mask=[True, False, False, True]), 2)


def by_running_sizes(grads, state, params):
    """The state begins as the integer 0, and then has floats for each row of the first parameter."""
    state = 0.9 * state + abs(jax.tree.leaves(grads)[0]).mean(axis=1)
    return jax.tree.map(lambda grad: -grad / (1 + state.max()), grads), state


GROWING = optax.GradientTransformation(lambda params: 0, by_running_sizes)


def by_optax(transformation, data, rate=1.0, names=None):
    transformation, params = optax.with_extra_args_support(transformation), Regression().initial
    params = dict(zip(names, params, strict=True)) if names else params

    def listed(params):
        return [params[name] for name in names] if names else params

    @jax.jit
    def step(params, state, batch):
        loss, grads = jax.value_and_grad(lambda params: Regression.jax_loss(listed(params), *batch))(params)
        updates, state = transformation.update(grads, state, params, value=loss)
        return jax.tree.map(lambda param, update: param + rate * update, params, updates), state

    state = transformation.init(params)
    for batch in data:
        params, state = step(params, state, batch)
    return flat(listed(params))


@pytest.mark.graphless
@pytest.mark.parametrize(
    ("options", "reference", "names"),
    [
        ({"update_method": BY_NAME}, BY_NAME, NAMES),
        ({"update_method": BY_POSITION}, BY_POSITION.gradient_transformation(), None),
        ({"update_method": GROWING}, GROWING, None),
        (
            {"update_method": optax.lamb, "update_method_args": {"b1": 0.5}, "grad_norm_clip": 0.1},
            optax.chain(optax.clip_by_global_norm(0.1), optax.lamb(1.0, b1=0.5)),
            None,
        ),
    ],
    ids=["labels by name", "a mask by position", "a state that changes its type", "a function that makes one"],
)
def test_the_rate_multiplies_optax_s_update(options, reference, names):
    problem, data = Regression(), batches(6)
    problem.optimizer(0.25, **options).optimize_many(list(map(np.stack, zip(*data, strict=True))))
    np.testing.assert_allclose(problem.values(), by_optax(reference, data, 0.25, names), atol=2e-6)


def test_any_state_is_saved_kept_through_a_skipped_step_and_shared_with_the_learner():
    problem, data = Regression(), batches(10)
    optimizer = problem.optimizer(1.0, update_method=STATEFUL)
    for batch in data[:3]:
        optimizer.optimize(batch)
    saved = safetensors.numpy.load(safetensors.numpy.save(optimizer.state_dict()))
    optimizer.optimize([data[0][0], data[0][1] * np.nan])
    changed = {key for key, value in optimizer.state_dict().items() if not np.array_equal(value, saved[key])}
    assert changed == {"skipped", "skipped_in_a_row"}

    def finished():
        for batch in data[3:]:
            optimizer.optimize(batch)
        return problem.values()

    np.testing.assert_allclose(straight := finished(), by_optax(STATEFUL, data), atol=1e-4)
    optimizer.load_state_dict(saved)
    np.testing.assert_array_equal(finished(), straight)
    optimizer.load_state_dict(saved)
    pure = optimizer.learner()
    state, _ = jax.lax.scan(pure.step, pure.init(), list(map(np.stack, zip(*data[3:], strict=True))))
    pure.commit(state)
    np.testing.assert_allclose(problem.values(), straight, atol=1e-4)
    with pytest.raises(ValueError, match="another rule.*optax/0/mu/w1"):
        Regression().optimizer(update_method=optax.adam).load_state_dict(saved)


@pytest.mark.graphless
def test_a_rate_that_the_user_has_bound_stays():
    w, optimizer = linear(0.5, update_method=functools.partial(optax.sgd, learning_rate=0.25))
    optimizer.optimize([[8]])
    assert w.get_value() == -1


@pytest.mark.graphless
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"update_method": optax.lbfgs}, "(?s)value_fn.*line search"),
        ({"update_method": optax.masked(optax.sgd(1), {"v": True})}, r"a dict with the keys \['w'\]"),
        ({"update_method": optax.adam, "update_method_args": {"beta1": 0}}, "adam: .*'beta1'.* It takes .*b1"),
        ({"update_method": optax.adam(1), "update_method_args": {"b1": 0}}, "has b1, but .* is made already"),
        ({"update_method": lambda: 3}, "returned 3. It must return an optax transformation"),
        ({"update_method": optax.adam, "strategy": ao.Sync(sharded=True)}, "optax .* cannot be sharded"),
        ({"update_method": "muon", "strategy": ao.Sync(sharded=True)}, "muon .* cannot be sharded"),
        ({"update_method": optax.polyak_sgd, "strategy": ao.Sync(accumulate=2)}, "the loss of one batch"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        linear(**options)
