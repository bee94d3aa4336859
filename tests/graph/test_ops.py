"""Values and gradients of lowered graphs against the library's own evaluation."""

import numpy as np
import pytest

import accel_opt as ao
from accel_opt.graph import T, lib, log_softmax, softmax
from accel_opt.graph.library import module
from tests.reference import assert_same, library_function

pytestmark = pytest.mark.device
ifelse = module("ifelse").ifelse
gradient = module("gradient")


def rows(x):
    return T.arange(x.shape[0])


# x is (4, 5), y is (5, 3), i holds 4 indices below 4, with a repeat.
CASES = {
    "dense": lambda x, y, i: [T.tanh(x @ y + 1), T.dot(x[0], y), T.dot(x[0], x[1]), T.outer(x[0], y[0])],
    "tall product": lambda x, y, i: [T.dot(T.tile(x, (1, 30)).T, x[:, :3]) / 4],
    "tensordot": lambda x, y, i: [T.tensordot(T.stack([x, x**2]), y, 1)],
    "elementwise": lambda x, y, i: [T.sigmoid(x) * T.softplus(x), T.erf(x) / abs(x), T.gammaln(x**2 + 1)],
    "piecewise": lambda x, y, i: [T.clip(x, -0.5, 0.5), T.maximum(x, 0), T.switch(x > 0, x, 0.1 * x)],
    "reductions": lambda x, y, i: [x.mean(0), x.var(1), x.prod(1), x.max(1), x.min(), T.cumsum(x, 1)],
    "softmax": lambda x, y, i: [softmax(x, axis=-1), log_softmax(x, axis=0), T.logsumexp(x, axis=1)],
    "shapes": lambda x, y, i: [x.reshape((x.shape[1], -1)), x.flatten() / x.size, x.dimshuffle(1, "x", 0)],
    "fills": lambda x, y, i: [T.alloc(x[0], x.shape[0] * 300, 5), T.eye(x.shape[0]) @ x, T.tile(x, (2, 1))],
    "join": lambda x, y, i: [T.concatenate([x, y.T]), T.stack([x, x], axis=1), T.repeat(x, 2, axis=0)],
    "slices": lambda x, y, i: [x[1:, ::-2], x[: y.shape[1], -1], x[x.shape[0] // 2 :], x[i[0]]],
    "gather": lambda x, y, i: [x[rows(x), i], x[i], x[:, i], x[i, 1:3], x[i[:, None], i], x[None, i]],
    "scatter": lambda x, y, i: [
        T.inc_subtensor(x[i], 2 * x),
        T.set_subtensor(x[rows(x), i], y[0, 0]),
        T.set_subtensor(x[: y.shape[1]], y.T),
        T.inc_subtensor(x[:, i], 1),
        T.set_subtensor(x[-1, ::-2], y[0]),
    ],
    "ifelse": lambda x, y, i: [ifelse(x[0, 0] > y[0, 0], x * 2, x**2)],
    "inner graph": lambda x, y, i: [module("compile.builders").OpFromGraph([x], [x[rows(x), 0] ** 2])(x)],
    "gradient edits": lambda x, y, i: [
        x * gradient.disconnected_grad(x),
        gradient.grad_clip(x, -0.1, 0.1) ** 2,
    ],
}


def arrays(rng):
    return rng.normal(size=(4, 5)), rng.normal(size=(5, 3)), np.array([2, 0, 2, 3])


def check_with_gradients(build, values):
    inputs = [T.dmatrix("x"), T.dmatrix("y"), T.lvector("i")]
    outputs = list(build(*inputs))
    loss = sum(T.sin(output).sum() for output in outputs)
    outputs += lib.grad(loss, inputs[:2], disconnected_inputs="ignore")
    assert_same(ao.compile_function(inputs, outputs)(*values), library_function(inputs, outputs)(*values))


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, rng):
    check_with_gradients(CASES[name], arrays(rng))


STEPS = [
    lambda a, b, i: T.tanh(a) + b,
    lambda a, b, i: a * T.sigmoid(b),
    lambda a, b, i: a - b.mean(axis=0, keepdims=True),
    lambda a, b, i: a / (1 + T.sqrt(1 + b**2)),
    lambda a, b, i: T.tanh(a @ b.T) @ a / a.shape[1],
    lambda a, b, i: T.log(softmax(a, axis=1)) + b[::-1],
    lambda a, b, i: a[i] + b[rows(b), i][:, None],
    lambda a, b, i: T.inc_subtensor(a[1:3], b[:2]),
    lambda a, b, i: T.concatenate([a[:, 2:], b[:, :2]], axis=1),
    lambda a, b, i: a.T.reshape(b.shape) * gradient.disconnected_grad(b),
    lambda a, b, i: T.log1p(T.exp(a)) - b.sum() / b.size,
]


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs(seed):
    rng = np.random.default_rng(seed)

    def build(x, y, i):
        made = [x, x @ y @ y.T / 4]
        for _ in range(7):
            made.append(STEPS[rng.integers(len(STEPS))](made[-1], made[rng.integers(len(made))], i))
        return [made[-1]]

    check_with_gradients(build, arrays(rng))


def test_dtypes_are_the_graphs():
    x, n, big, small = T.fvector(), T.ivector(), T.lvector(), T.bvector()
    outputs = [x * 0.1, x * n, n / n, n // 2, n % 3, big + 1, small.sum(), T.exp(small), x > n, (x > 0).all()]
    outputs += [x.argmax(), T.sort(x), T.argsort(x), T.round(x), T.set_subtensor(x[x > 0], 7), x.mean()]
    values = (
        np.float32([0.3, -2.5, 1]),
        np.int32([-7, 2, 2**24 + 1]),
        np.int64([2**40]),
        np.int8([4, 5, 6] * 50),
    )
    inputs = [x, n, big, small]
    ours = ao.compile_function(inputs, outputs)(*values)
    assert_same(ours, library_function(inputs, outputs)(*values))
    assert ours[5][0] == 2**40 + 1


def test_stabilizing_rewrites_run():
    x = T.fvector()
    outputs = [T.log(T.sigmoid(x)), T.log(1 + T.exp(x)), T.log(softmax(x, axis=0)), T.log(T.exp(x).sum())]
    results = ao.compile_function([x], outputs)([-1000, 1000])
    for result, expected in zip(results, [[-1000, 0], [0, 1000], [-2000, 0], 1000], strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-6)


def test_operands_that_do_not_fit_are_errors_also_in_a_gradient():
    x, y = T.dvector("x"), T.dvector("y")
    slope = ao.compile_function([x, y], lib.grad((x * y).sum(), y))
    with pytest.raises(ValueError, match="'x'"):
        slope(np.ones(4), np.ones(3))
    if lib.__name__ == "pytensor":
        for function in (slope, ao.compile_function([x, y], T.broadcast_to(y, (2, x.shape[0])))):
            with pytest.raises(ValueError, match="not declared broadcastable"):
                function(np.ones(4), np.ones(1))


def test_an_integer_scalar_may_decide_a_shape():
    data, start = lib.shared(np.arange(5.0)), lib.shared(np.int64(0))
    x, index = T.dvector(), T.lscalar()
    batch = ao.compile_function([index], x * 2, givens={x: data[index * 2 : (index + 1) * 2]})
    assert [batch(n).tolist() for n in range(3)] == [[0, 2], [4, 6], [8]]
    tail = ao.compile_function([], data[start:], updates={start: start + 3})
    assert [tail().tolist() for _ in range(2)] == [[0, 1, 2, 3, 4], [3, 4]]


def test_increments_that_follow_from_shapes_alone_are_kept():
    x = T.dmatrix()
    outputs = [lib.grad(x[-1].sum(), x), T.inc_subtensor(T.zeros(x.shape)[x.shape[1] - 1], 1)]
    for result in ao.compile_function([x], outputs)(np.zeros((2, 2))):
        assert result.tolist() == [[0, 0], [1, 1]]
