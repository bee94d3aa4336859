"""Graphs written as ONNX and run by onnxruntime, against the library's own evaluation."""

import sys

import numpy as np
import pytest

from accel_opt import nn
from accel_opt.graph import RandomStream, T, conv2d, lib, log_softmax, pool2d, softmax
from accel_opt.graph.library import IS_AESARA, Apply, Op, module, scan
from accel_opt.graph.onnx import ExportError, Port, to_model
from accel_opt.rl.residual import ResidualTrunk
from tests.onnx_runtime import session_for
from tests.reference import assert_same, library_function

x, cube, images, i, small = T.fmatrix(), T.ftensor3(), T.ftensor4(), T.lvector(), T.TensorType("uint8", (None,) * 2)()
PORTS = {
    "x": Port(x, (None, 5)),
    "cube": Port(cube, (None, 3, 5)),
    "images": Port(images, (None, 2, 7, 6)),
    "i": Port(i, (None,)),
    "small": Port(small, (None, 5)),
}
RNG = np.random.default_rng(0)
W, FILTERS = (lib.shared(RNG.normal(size=shape).astype("float32")) for shape in [(5, 4), (4, 2, 3, 2)])
rows, unit, ifelse = T.arange(x.shape[0]), T.tanh(x) * np.float32(0.9), module("ifelse").ifelse


def recurrent(kind):
    layer = kind(5, 2, rng=RNG)
    return layer(cube, x[:, : layer.state_size], cube[:, :, 0] > 0)


def norms():
    conv, by_layer, by_batch = nn.Conv(2, 5, 3, rng=RNG, padding=1), nn.LayerNorm(5), nn.BatchNorm(5)
    for variable in [*by_layer.get_params(), *by_batch.get_params(), by_batch.mean, by_batch.variance]:
        variable.set_value(RNG.uniform(1, 2, 5).astype("float32"))
    return [by_layer(x), by_layer(conv(images)), by_batch(x, training=False), by_batch(conv(images), training=False)]


def aesaras_own():
    nnet, pool = module("tensor.nnet"), module("tensor.signal.pool").pool_2d
    statistics = [W[:, 0], W[:, 1], W[:, 2], W[:, 3] ** 2]
    return [
        nnet.conv2d(images, FILTERS, border_mode="half", filter_dilation=(2, 1)),
        nnet.conv2d(images, FILTERS[:, :1], subsample=(2, 1), filter_flip=False, num_groups=2),
        *(pool(images, (3, 2), ignore_border=False, mode=mode) for mode in ("max", "sum", "average_inc_pad")),
        *(pool(images, (3, 2), True, (1, 2), (1, 1), mode) for mode in ("average_inc_pad", "average_exc_pad")),
        module("tensor.nnet.batchnorm").batch_normalization_test(x, *statistics),
        nnet.relu(x),
    ]


def pytensors_own():
    return [
        T.matmul(cube, cube.dimshuffle(0, 2, 1)),
        T.matvec(cube, x),
        T.vecmat(cube[:, :, 0], cube),
        T.einsum("bij,bj->bi", cube, x),
        T.pad(x, [(0, 0), (1, 2)], constant_values=3),
        T.pad(x, [(0, 0), (2, 1)], mode="reflect"),
        T.linalg.norm(x, axis=1),
    ]


UNARY = ["exp", "exp2", "expm1", "log1p", "sin", "cos", "tan", "sinh", "cosh", "arcsin", "arccos", "arctan", "arcsinh"]
UNARY += ["arctanh", "erf", "erfc", "sigmoid", "softplus", "square", "reciprocal", "deg2rad", "rad2deg"]
CASES = {
    "functions": lambda: [getattr(T, name)(unit) for name in UNARY],
    "roots and logs": lambda: [f(x**2 + 1) for f in (T.sqrt, T.log, T.log2, T.log10, T.arccosh, lambda v: v**-0.3)],
    "what rewrites replace": lambda: [x**3 + x**4, 2**x, T.log(1 - T.exp(-abs(x))), T.log(T.sigmoid(x))],
    "rounding": lambda: [
        *(f(T.floor(4 * x) / 2) for f in (T.ceil, T.trunc, T.round, T.round_half_away_from_zero)),
        *(x % -0.75, x // 0.75, (i - 2) % 3, (i - 2) // -3, T.arctan2(x, x[:, ::-1])),
    ],
    "piecewise": lambda: [T.clip(x, -0.5, 1), T.maximum(x, 0), T.minimum(i, 2), T.switch(x > 0, x, -np.inf), abs(-x)],
    "logic": lambda: [
        (x > 0) & ~(x >= 1) | (T.eq(small, 3) ^ T.neq(i, 1)[:, None]),
        *(T.switch(small, x < 0, x <= 1), T.isinf(1 / T.floor(x)), T.isnan(T.sqrt(x)), ifelse(W[0, 0] > 0, x, -x)),
    ],
    "dtypes": lambda: [small * small, small / 255, small.sum(1), small.max(1), small.argmax(1), T.erf(x * i[:, None])],
    "reductions": lambda: [
        *(cube.sum((1, 2)), x.mean(1), x.std(1, keepdims=True), x.prod(1), x.max(1), x.min(1), x.mean()),
        *((x > 0).all(1), (x > 1).any(1), x.argmin(1), cube.argmax((1, 2)), T.cumsum(x, 1), T.sort(x), T.argsort(x)),
    ],
    "softmax": lambda: [softmax(x, axis=-1), log_softmax(cube, axis=1), softmax(x, axis=None), T.logsumexp(x, axis=1)],
    "products": lambda: [
        *(x @ W + 1, T.dot(x, W[:, 0]), T.dot(cube, W), T.tensordot(cube, W[:3].T, [[1], [1]]), x.T @ x),
        *((cube * x[:, None]).sum(2), T.dot(small, W), *([T.batched_dot(cube, x)] if IS_AESARA else [])),
    ],
    "shapes": lambda: [
        *(cube.reshape((x.shape[0], -1)), cube.reshape((-1, 5)), cube.flatten(2) / cube.size, x.dimshuffle(1, "x", 0)),
        *(T.ones_like(x), T.zeros((x.shape[0], 2)), T.tile(x, (1, 2)), T.roll(x, 2, 1)),
        *(T.repeat(x, 2, axis=1), T.repeat(x, [1, 0, 3, 1, 2], axis=1)),
        *(T.concatenate([x, small], 1), T.stack([x, -x], 1), *T.split(x, [2, 3], n_splits=2, axis=1), x.shape),
    ],
    "slices": lambda: [x[:, 1:4], cube[:, -1, ::-2], cube[:, :, 3:0:-1], x[x.shape[0] // 2 :], W[i[0]]],
    "gathers": lambda: [
        *(W[i], W[small % 5], x[rows, i], x[:, i], x[:, [4, -2]], cube[rows, :, i], cube[:, i % 3, i], cube[0, :, i]),
        *(W[None, i], x[:, np.arange(5) != 1], T.eye(5)[i], T.take_along_axis(x, i[:, None], 1)),
    ],
    "scatters": lambda: [
        *(T.extra_ops.to_one_hot(i, 5), T.inc_subtensor(W[i], x[:, :4]), T.set_subtensor(x[:, 1::2], 7)),
        *(T.set_subtensor(x[:1], W[:, 0]), T.set_subtensor(x[x > 0], 2)),
    ],
    "images": lambda: [
        *(conv2d(images, FILTERS), conv2d(images, FILTERS, stride=(2, 1), padding=(1, 2))),
        *(pool2d(images, 2), pool2d(images, (3, 2), stride=1, mode="mean"), pool2d(images, 3, stride=2, padding=1)),
    ],
    "norms": norms,
    "residual": lambda: [
        ResidualTrunk(5, 3, 2, rng=RNG, activation=T.tanh, backprop=backprop)(x)
        for backprop in ("plain", "recompute", "reversible")
    ],
    "recurrent": lambda: [*recurrent(nn.Lstm), *recurrent(nn.Gru)],
    "scan": lambda: scan(
        lambda step, before, last: [before - last * step, step**2],
        [x.T],
        [{"initial": cube[:, :2, 0].T, "taps": [-2, -1]}, None],
    ),
    "the library's own": aesaras_own if IS_AESARA else pytensors_own,
}


def arrays(rng, count):
    floats = {name: rng.normal(size=(count, *port.shape[1:])).astype("float32") for name, port in PORTS.items()}
    return floats | {"i": rng.integers(5, size=count), "small": rng.integers(256, size=(count, 5), dtype=np.uint8)}


def exported(outputs):
    return to_model(PORTS, {f"output {n}": output for n, output in enumerate(outputs)})


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("case", CASES)
def test_a_model_computes_its_graph_for_any_batch(case, rng):
    outputs = list(CASES[case]())
    session = session_for(exported(outputs))
    reference = library_function([port.variable for port in PORTS.values()], outputs)
    for given in (arrays(rng, 1), arrays(rng, 6)):
        assert_same(session.run(None, given), reference(*given.values()), rtol=1e-4, atol=1e-5)


def test_a_model_is_as_stable_as_the_compiled_graph(rng):
    session = session_for(exported([T.log(softmax(x, axis=1)), T.log(1 + T.exp(x))]))
    logits = np.array([[1000, 0, -1000, 0, 0]], np.float32)
    logs, softplus = session.run(None, arrays(rng, 1) | {"x": logits})
    np.testing.assert_allclose(logs, logits - 1000)
    np.testing.assert_allclose(softplus, np.logaddexp(0, logits), rtol=1e-6, atol=1e-9)


def test_a_model_has_pinned_versions_a_free_batch_axis_and_named_parameters(rng):
    layer = nn.Dense(5, 2, rng=rng, name="head")
    model = to_model({"x": PORTS["x"]}, {"y": layer(x)})
    assert (model.ir_version, [(each.domain, each.version) for each in model.opset_import]) == (8, [("", 17)])
    assert {"head.W", "head.b"} <= {array.name for array in model.graph.initializer}
    session = session_for(model)
    ports = [(port.name, port.shape) for port in session.get_inputs() + session.get_outputs()]
    assert ports == [("x", ["batch", 5]), ("y", ["batch", 2])]


class Mystery(Op):
    def make_node(self, value):
        return Apply(self, [value], [value.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Mystery()(x), "The op Mystery .* cannot be written as ONNX"),
        (lambda: T.gammaln(x), "The op GammaLn .* cannot be written as ONNX"),
        (lambda: scan(lambda row, total: total + row, [x], x[0]), "The op Scan .* unless its number of steps"),
        (lambda: x + RandomStream(0).normal(size=(5,)), "The op NormalRV draws random numbers"),
        (lambda: x * T.fscalar("scale"), "needs scale, which is not among"),
        (
            lambda: lib.shared(np.zeros((2**27, 5), np.float32), "table", borrow=True)[i],
            "2.50 GiB, and an ONNX file holds under 2 GiB. Its largest array is table",
        ),
    ],
)
def test_what_cannot_be_written_is_named(build, message):
    with pytest.raises(ExportError, match=message):
        exported([build()])


def test_a_missing_onnx_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match="extra `onnx`"):
        exported([x])
