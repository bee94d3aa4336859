"""Special functions, padding, linear algebra and Aesara's fused ops, against SciPy and numpy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from scipy import special

import accel_opt as ao
from accel_opt.graph import LoweringError, T, lib, softmax
from accel_opt.graph.library import module
from tests.reference import assert_same, evaluate, library_function

pytestmark = pytest.mark.device
AESARA = lib.__name__ == "aesara"
only_aesara = pytest.mark.skipif(not AESARA, reason="PyTensor has no such op")
only_pytensor = pytest.mark.skipif(AESARA, reason="Aesara has no such op")


def test_special_functions():
    def results(of, x):
        shared = [of.erfcx(x), of.erfcinv(x), of.j0(x), of.jv(1.5, x), of.iv(2.0, x), of.psi(x - 0.5)]
        shared += [of.hyp2f1(-0.5, 2.0, 3.0, -x), of.owens_t(x, 2.0), of.gammainc(x - 0.5, 1.0)]
        return shared if AESARA else [*shared, of.polygamma(2, x), of.kve(1.0, x), of.betaincinv(2.0, x, 0.25)]

    x = np.array([0.5, 0.75, 1.9])
    assert_same(evaluate(lambda x: results(module("tensor.math"), x), x), results(special, x))


def test_the_logarithm_of_a_power_is_whole():
    twos, tens = evaluate(lambda x, y: [T.log2(x), T.log10(y)], 2.0 ** np.arange(30), 10.0 ** np.arange(20))
    assert (twos.tolist(), tens.tolist()) == (list(range(30)), list(range(20)))


def test_the_gradient_of_a_function_that_sums_a_series():
    k = np.array([0.5, 7.0])
    (slope,) = evaluate(lambda k: [lib.grad(T.gammainc(k, 2.0).sum(), k)], k)
    np.testing.assert_allclose(slope, (special.gammainc(k + 1e-6, 2) - special.gammainc(k - 1e-6, 2)) / 2e-6, rtol=1e-6)


@only_pytensor
def test_padding(rng):
    x, widths = rng.normal(size=(3, 2)), ((1, 4), (0, 2))
    ways = [{"mode": mode} for mode in ("constant", "edge", "linear_ramp", "wrap", "minimum")]
    ways += [{"mode": "mean", "stat_length": 2}, {"mode": "linear_ramp", "end_values": (1, 2)}]

    def build(x, end):
        slope = lib.grad(T.sin(T.pad(x, widths, "edge")).sum(), x)
        return [*(T.pad(x, widths, **way) for way in ways), T.pad(x, 1, "linear_ramp", end_values=end), slope]

    *padded, slope = evaluate(build, x, np.array(3.0))
    assert_same(padded, [*(np.pad(x, widths, **way) for way in ways), np.pad(x, 1, "linear_ramp", end_values=3)])
    np.testing.assert_allclose(slope, jax.grad(lambda x: jnp.sin(jnp.pad(x, widths, "edge")).sum())(x), rtol=1e-4)


def test_products_and_symmetric_matrices(rng):
    a, b = rng.normal(size=(2, 3, 3))
    eigh, solve = (
        (module("tensor.nlinalg").eigh, module("tensor.slinalg").solve) if AESARA else (T.linalg.eigh, T.linalg.solve)
    )
    rows = T.batched_dot if AESARA else T.vecdot
    assert_same(
        evaluate(lambda a, b: [rows(a, b), eigh(a)[0], solve(a, b, assume_a="sym")], a, b),
        [(a * b).sum(1), np.linalg.eigvalsh(a), scipy.linalg.solve(a, b, assume_a="sym")],
    )


def test_searching_choosing_and_dividing():
    x, i, extra = np.array([3.0, 1.0, 2.0]), np.array([2, 0, 1]), module("tensor.extra_ops")

    def build(x, i):
        found = extra.searchsorted(x, x, "right", T.argsort(x))
        return [
            found,
            T.choose(i, T.outer(x, x)),
            T.inverse_permutation(i),
            extra.ravel_multi_index((i, i), (3, 4)),
            7 // i,
        ]

    assert [each.tolist() for each in evaluate(build, x, i)] == [[3, 1, 2], [6, 3, 2], [1, 2, 0], [10, 0, 5], [3, 0, 7]]


def test_a_sparse_product_is_refused_by_name():
    sparse, x = module("sparse"), T.dmatrix()
    with pytest.raises(LoweringError, match="SparseTensorType"):
        ao.compile_function([x], sparse.dot(sparse.as_sparse_variable(scipy.sparse.csr_matrix(np.eye(2))), x))


@only_aesara
def test_aesaras_cross_entropy_has_a_finite_gradient_and_checks_its_labels():
    logits, labels = T.dmatrix(), T.lvector("labels")
    loss = module("tensor.nnet").categorical_crossentropy(softmax(logits, axis=-1), labels).sum()
    slope = ao.compile_function([logits, labels], lib.grad(loss, logits))
    assert slope([[0, 0], [1000, -1000]], [0, 1]).tolist() == [[-0.5, 0.5], [1, -1]]
    with pytest.raises(IndexError, match="labels"):
        slope(np.zeros((2, 2)), [0, 2])


@only_aesara
def test_aesaras_batch_normalization(rng):
    x, v, norm = T.dmatrix(), T.dvector(), module("tensor.nnet.batchnorm")
    outputs = list(norm.batch_normalization_train(x, v, 2 * v, running_mean=v, running_var=v * v))
    outputs += [*lib.grad(T.sin(outputs[0]).sum(), [x, v]), norm.batch_normalization_test(x, v, v, -v, v * v)]
    arrays = rng.normal(size=(5, 3)), rng.normal(size=3)
    assert_same(ao.compile_function([x, v], outputs)(*arrays), library_function([x, v], outputs)(*arrays))
