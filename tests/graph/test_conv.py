import importlib

import jax
import numpy as np
import pytest
import scipy.signal

import accel_opt as ao
from accel_opt.graph import T, conv2d, cpu, lib, pool2d
from accel_opt.graph.library import module
from accel_opt.graph.rules import correlation
from tests.reference import assert_same, library_function

pytestmark = pytest.mark.device
only_aesara = pytest.mark.skipif(lib.__name__ != "aesara", reason="PyTensor has no such op")


def check(build, rng, channels=4, second_order=False):
    x, w = T.dtensor4(), T.dtensor4()
    y = build(x, w)
    outputs = [y, *lib.grad(T.sin(y).sum(), [x, w], disconnected_inputs="ignore")]
    if second_order:
        outputs += lib.grad(sum((g**2).sum() for g in outputs[1:]), [x, w])
    values = rng.normal(size=(2, 4, 9, 8)), rng.normal(size=(6, channels, 3, 2))
    results = ao.compile_function([x, w], outputs)(*values)
    assert_same(results, library_function([x, w], outputs)(*values))
    return values, results[0]


@pytest.mark.parametrize(("stride", "padding"), [((1, 1), (0, 0)), ((2, 3), (1, 2)), ((3, 2), (0, 0))])
@pytest.mark.parametrize("small", [0, 10**9], ids=["by kernel", "by patches"])
def test_conv2d(stride, padding, small, rng, monkeypatch):
    monkeypatch.setattr(correlation, "_SMALL_PATCH_MATRIX", small)
    (x, w), y = check(lambda x, w: conv2d(x, w, stride=stride, padding=padding), rng, second_order=True)
    image = np.pad(x[1], [(0, 0), *((p, p) for p in padding)])
    expected = scipy.signal.correlate(image, w[5], "valid")[0, :: stride[0], :: stride[1]]
    np.testing.assert_allclose(y[1, 5], expected)


@pytest.mark.skipif(jax.__version_info__ >= (0, 10), reason="it gets this right by itself")
@pytest.mark.parametrize("small", [0, 10**9], ids=["by kernel", "by patches"])
def test_older_jax_is_kept_from_miscompiling_under_its_default_flags(small, rng, monkeypatch):
    """scripts/test sets XLA_FLAGS that would hide the fault. Options for one compilation override those."""
    defaults = {"xla_cpu_use_fusion_emitters": True, "xla_backend_optimization_level": 3}
    ours = cpu.compiler_options
    assert ours(convolves=True)["xla_cpu_use_fusion_emitters"] is False  # Not every processor shows the fault.
    monkeypatch.setattr(cpu, "compiler_options", lambda **facts: defaults | (ours(**facts) or {}))
    monkeypatch.setattr(correlation, "_SMALL_PATCH_MATRIX", small)
    check(lambda x, w: conv2d(x, w, stride=(2, 3), padding=(1, 2)), rng, second_order=True)


def test_hessian_vector_products_through_pooling_and_convolution(rng):
    x, v, w = T.dtensor4(), T.dtensor4(), rng.normal(size=(2, 1, 2, 2))
    features = T.tanh(conv2d(x, w))
    slope = lib.grad(T.sin(pool2d(features, 2)).sum() + (pool2d(features, 3, stride=1, mode="mean") ** 3).sum(), x)
    products = [lib.grad((slope * v).sum(), x)]
    if lib.__name__ == "aesara":  # PyTensor makes this one of gradients too.
        products.append(module("gradient").Rop(slope, x, v))
    (at, along), slope_at = rng.normal(size=(2, 1, 1, 7, 6)), library_function([x], slope)
    difference = (slope_at(at + 1e-6 * along) - slope_at(at - 1e-6 * along)) / 2e-6
    in_python = library_function([x, v], products[0])(at, along)
    for product in [*ao.compile_function([x, v], products)(at, along), in_python]:
        np.testing.assert_allclose(product, difference, atol=1e-7)


@only_aesara
def test_aesaras_max_pooling_gives_the_gradient_to_each_equal_maximum(rng):
    x, pool = T.dmatrix(), module("tensor.signal.pool").pool_2d
    pooled = [pool(x, (2, 2), ignore_border=True), pool(x, (3, 2), stride=(2, 1), ignore_border=False)]
    slope = lib.grad(sum(T.sin(each).sum() for each in pooled), x)
    outputs, image = [slope, lib.grad((slope**2).sum(), x)], rng.integers(1, 3, (6, 5)).astype(float)
    assert_same(ao.compile_function([x], outputs)(image), library_function([x], outputs)(image))


@pytest.mark.parametrize("mode", ["max", "mean"])
@pytest.mark.parametrize("stride", [None, (1, 2)])
def test_pool2d(mode, stride, rng):
    (x, _), y = check(lambda x, w: pool2d(x, (2, 3), stride=stride, mode=mode), rng)
    assert y[1, 2, 0, 0] == pytest.approx(getattr(x[1, 2, :2, :3], mode)())


@pytest.mark.parametrize("mode", ["max", "mean"])
def test_padding_is_no_maximum_and_counts_in_a_mean(mode, rng):
    def build(x, w):
        return pool2d(x - 9, 3, stride=2, padding=(1, 2), mode=mode) * w[0, 0, 0, 0]

    (x, w), y = check(build, rng, second_order=True)
    corner = x[1, 2, :2, :1] - 9
    assert y[1, 2, 0, 0] / w[0, 0, 0, 0] == pytest.approx(corner.max() if mode == "max" else corner.sum() / 9)


@only_aesara
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"filter_flip": False, "subsample": (2, 2), "border_mode": "half"},
        {"border_mode": "full", "filter_dilation": (2, 1)},
        {"border_mode": ((1, 0), 2), "num_groups": 2},
    ],
)
def test_aesaras_convolution(options, rng):
    convolve = importlib.import_module("aesara.tensor.nnet.abstract_conv").conv2d
    check(lambda x, w: convolve(x, w, **options), rng, channels=4 // options.get("num_groups", 1))


def test_bad_arguments_are_named():
    x = T.ftensor4("frames")
    with pytest.raises(ValueError, match="stride must be"):
        conv2d(x, x, stride=0)
    with pytest.raises(ValueError, match="padding must be less than size"):
        pool2d(x, 2, padding=2)
    with pytest.raises(ValueError, match="filters must have 4 axes"):
        conv2d(x, T.fmatrix())
    with pytest.raises(ValueError, match="frames.*larger than"):
        ao.compile_function([x], conv2d(x, np.ones((1, 1, 5, 5), "float32")))(np.ones((1, 1, 3, 3)))


@only_aesara
@pytest.mark.parametrize(
    "options",
    [
        {"ignore_border": True, "pad": (1, 1)},
        {"ignore_border": False, "stride": (3, 2)},
        {"ignore_border": False, "mode": "average_inc_pad"},
        {"ignore_border": True, "mode": "average_inc_pad", "pad": (1, 0)},
        {"ignore_border": True, "mode": "sum", "stride": (1, 2)},
    ],
)
def test_aesaras_pooling(options, rng):
    pool = importlib.import_module("aesara.tensor.signal.pool").pool_2d
    check(lambda x, w: pool(x, (2, 3), **options), rng)


def test_a_large_sum_over_all_but_the_channels(rng):
    x, images = T.dtensor4(), rng.normal(size=(9, 5, 30, 31))
    np.testing.assert_allclose(ao.compile_function([x], x.sum(axis=(0, 2, 3)))(images), images.sum(axis=(0, 2, 3)))
