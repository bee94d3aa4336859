import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accel_opt as ao
from accel_opt.backprop import recompute_grad
from accel_opt.graph import RandomStream, T, conv2d, lib, register_lowering, softmax
from accel_opt.graph.effects import Fetch
from accel_opt.graph.library import disconnected_grad, module, scan
from tests.backprop.checks import Dropout, assert_close, normal, value_and_gradients, values_of, weights

pytestmark = pytest.mark.device


def test_two_arguments_and_outputs_nested_with_dropout(rng):
    x, y, drop = T.fmatrix("x"), T.fmatrix("y"), Dropout()
    u, v = params = [weights(rng, 5, 5), weights(rng, 5, 5)]
    gate = T.sigmoid(x)  # Captured, and a function of an argument.

    @recompute_grad
    def inner(a):
        return drop(T.tanh(a @ u))

    @recompute_grad
    def outer(a, *, b):
        first = inner(a) * b * gate
        return first, drop(T.tanh(inner(first) @ v))  # One output feeds the other.

    first, second = outer(x, b=y)
    loss = T.sin(first).sum() + (second**2).sum()
    function = ao.compile_function([x, y], [loss, *lib.grad(loss, [x, y, *params]), *drop.masks])

    def plain(x, y, u, v, masks):
        first = jnp.tanh(x @ u) * masks[0] * y * jax.nn.sigmoid(x)
        return jnp.sin(first).sum() + ((jnp.tanh(jnp.tanh(first @ u) * masks[1] @ v) * masks[2]) ** 2).sum()

    arrays = normal(rng, 16, 5), normal(rng, 16, 5)
    results, later = function(*arrays), function(*arrays)
    assert_close(results[:5], value_and_gradients(plain, *arrays, *values_of(params), masks=results[5:]))
    assert len({mask.tobytes() for mask in results[5:] + later[5:]}) == 6


def test_convolution_and_attention(rng):
    images = T.ftensor4("images")
    params = [lib.shared(normal(rng, 4, 2, 3, 3, scale=0.3)), *(weights(rng, 4, 4) for _ in range(3))]

    def block(images):
        filters, query, key, value = params
        maps = T.tanh(conv2d(images, filters, stride=2, padding=1))
        tokens = maps.reshape((images.shape[0], 4, -1)).dimshuffle(0, 2, 1)
        q, k, v = (T.tensordot(tokens, w, 1) for w in (query, key, value))
        attention = softmax((q[:, :, None] * k[:, None]).sum(axis=3), axis=-1)
        return tokens + (attention[:, :, :, None] * v[:, None]).sum(axis=2)

    def plain(images, filters, query, key, value):
        maps = jnp.tanh(jax.lax.conv(images, filters, (2, 2), [(1, 1), (1, 1)]))
        tokens = maps.reshape(len(images), 4, -1).swapaxes(1, 2)
        attention = jax.nn.softmax(tokens @ query @ (tokens @ key).swapaxes(1, 2))
        return jnp.sin(tokens + attention @ tokens @ value).sum()

    loss, array = T.sin(recompute_grad(block)(images)).sum(), normal(rng, 3, 2, 6, 6)
    results = ao.compile_function([images], [loss, *lib.grad(loss, [images, *params])])(array)
    assert_close(results, value_and_gradients(plain, array, *values_of(params)))


def test_inside_a_scan_and_to_second_order(rng):
    x, w = T.fmatrix("x"), weights(rng, 3, 3)
    cell = recompute_grad(lambda row, state: T.tanh(state @ w + row))
    penalty = (lib.grad(cell(x[0], x[1]).sum(), x) ** 2).sum()
    loss = scan(cell, x, x[0])[-1].sum() + penalty

    def plain(x, w):
        state = x[0]
        for row in x:
            state = jnp.tanh(state @ w + row)
        return state.sum() + (jax.grad(lambda x: jnp.tanh(x[1] @ w + x[0]).sum())(x) ** 2).sum()

    array = normal(rng, 4, 3)
    results = ao.compile_function([x], [loss, *lib.grad(loss, [x, w])])(array)
    assert_close(results, value_and_gradients(plain, array, w.get_value()))


def test_integers_shapes_and_containers():
    Result = collections.namedtuple("Result", "picked best same")
    x, actions, count = T.fmatrix("x"), T.lvector("actions"), T.lscalar("count")

    @recompute_grad
    def pick(arrays, power):
        values = arrays["x"]
        return Result((values[T.arange(values.shape[0]), actions] ** power)[:count], values.argmax(axis=1), values)

    result = pick({"x": x}, 2)
    assert result.same is x
    function = ao.compile_function([x, actions, count], [result.best, lib.grad(result.picked.sum(), x)])
    for n, expected in [(1, [[0, 4], [0, 0]]), (2, [[0, 4], [8, 0]])]:
        best, gradient = function([[1, 2], [4, 3]], [1, 0], n)
        assert (best.tolist(), gradient.tolist()) == ([1, 0], expected)


def test_blocks_that_differ_only_in_a_constant_stay_apart():
    x = T.fvector("x")
    double, triple, again = (recompute_grad(lambda x, k=k: x * np.float32(k))(x) for k in (2, 3, 2))
    assert double.owner.op is again.owner.op
    assert np.ravel(ao.compile_function([x], [double, triple])([1])).tolist() == [2, 3]


class Floor(lib.graph.op.Op):
    """An op with no gradient."""

    __props__ = ()

    def make_node(self, x):
        return lib.graph.basic.Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.floor(inputs[0])


register_lowering(Floor)(lambda op, x: jnp.floor(x))


def test_stopped_and_undefined_gradients_are_as_without_it():
    x, stopped, floored = T.fvector("x"), T.fvector("stopped"), T.fvector("floored")
    loss = recompute_grad(lambda x: x * disconnected_grad(x * stopped) * Floor()(floored))(x).sum()
    assert ao.compile_function([x, stopped, floored], lib.grad(loss, x))([3], [2], [5.5]) == [30]
    with pytest.raises(module("gradient").DisconnectedInputError):
        lib.grad(loss, stopped)
    with pytest.raises(module("gradient").NullTypeGradError):
        lib.grad(loss, floored)


def test_the_library_can_evaluate_it_with_the_draws_replayed():
    x, drop = T.fvector("x"), Dropout()
    y = recompute_grad(drop)(x)
    function = lib.function([x], [y, lib.grad(y.sum(), x)], mode=module("compile.mode").Mode("py", None))
    (first, gradient), (second, _) = (function(np.ones(64, "float32")) for _ in range(2))
    assert np.array_equal(first, gradient) and not np.array_equal(first, second)


@pytest.mark.parametrize("log_inside", [True, False])
def test_large_logits_in_an_optimizer(log_inside):
    x, logits = T.fmatrix("x"), lib.shared(np.array([[1000, -1000]], "float32"))
    if log_inside:
        log_probs = recompute_grad(lambda x: T.log(softmax(x * logits, axis=-1)))(x)
    else:
        log_probs = T.log(recompute_grad(lambda x: softmax(x * logits, axis=-1))(x))
    optimizer = ao.A2cOptimizer(1, update_method="sgd")
    optimizer.initialize([x], -log_probs[0, 1], None, [logits])
    assert optimizer.optimize([np.ones((1, 2))])[0] == 2000
    assert logits.get_value().tolist() == [[999, -999]]


def test_each_of_ppos_steps_draws_afresh_and_replays_its_own_draws():
    x, w, drop = T.fmatrix("x"), lib.shared(np.zeros(200, "float32")), Dropout()
    optimizer = ao.PpoOptimizer(1, update_method="sgd", epochs=3, minibatch_size=1)
    optimizer.initialize([x], -recompute_grad(lambda x: drop(x + w))(x).sum(), None, [w])
    losses, norms = optimizer.optimize([np.ones((1, 200))])
    assert set(w.get_value()) == {0, 1, 2, 3}  # How often each unit was kept.
    assert -losses[0] == pytest.approx(norms[0] ** 2)  # The first mask's count, forwards and backwards.


def test_refusals():
    x, stream = T.fvector("x"), RandomStream(0)
    with pytest.raises(TypeError, match="takes a function"):
        recompute_grad(x)
    with pytest.raises(TypeError, match="output 1 must be a variable"):
        recompute_grad(lambda x: (x, None))(x)
    with pytest.raises(ValueError, match="uses a channel"):
        recompute_grad(lambda x: x + Fetch(list, np.dtype("float32"), (2,))())(x)
    with pytest.raises(ValueError, match="draws inside a scan"):
        recompute_grad(lambda x: lib.scan(lambda item: item + stream.normal(), x)[0])(x)


def test_an_optimizer_stabilizes_and_checks_within_a_block():
    w, actions = lib.shared(np.float32([1000, -1000])), T.lvector("actions")
    p = softmax(w[None], axis=-1)
    optimizer = ao.A2cOptimizer(1.0, update_method="sgd")
    optimizer.initialize([actions], recompute_grad(lambda: -T.log(p[0, actions]).sum())(), None, [w])
    assert optimizer.optimize([[1]])[0] == 2000 and w.get_value().tolist() == [999, -999]
    with pytest.raises(IndexError):
        optimizer.optimize([[2]])


def test_givens_for_a_variable_of_a_block_are_refused():
    x, made = T.fvector(), []
    y = recompute_grad(lambda x: made.append(x + 1) or 2 * made[0])(x)
    with pytest.raises(ValueError, match="made inside"):
        ao.compile_function([x], y, givens={made[0]: x})
