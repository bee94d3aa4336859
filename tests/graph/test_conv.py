import importlib

import numpy as np
import pytest
import scipy.signal

import accel_opt as ao
from accel_opt.graph import T, conv2d, lib, pool2d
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


@pytest.mark.parametrize("mode", ["max", "mean"])
@pytest.mark.parametrize("stride", [None, (1, 2)])
def test_pool2d(mode, stride, rng):
    (x, _), y = check(lambda x, w: pool2d(x, (2, 3), stride=stride, mode=mode), rng)
    assert y[1, 2, 0, 0] == pytest.approx(getattr(x[1, 2, :2, :3], mode)())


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
