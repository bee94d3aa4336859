"""The native kernels for convolution and pooling, against XLA's own operations."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from accel_opt.graph import T, compile_function, conv2d, cpu, lib, pool2d, views
from accel_opt.graph.kernels import calling, convolution
from accel_opt.graph.kernels.windows import Pass, Windows
from accel_opt.graph.rules.correlation import Correlation
from accel_opt.rl.convolutions import Convolutions
from accel_opt.rl.envs.interface import Part
from accel_opt.rl.settings import NetworkSettings
from tests.reference import library_function

pytestmark = pytest.mark.skipif(not cpu.in_use(), reason="they are for CPUs")
graphless = pytest.mark.graphless


def whole(rng, shape):
    """Small whole numbers make every sum exact, in any order."""
    return rng.integers(-3, 4, shape).astype(np.float32)


def random_windows(rng):
    size, stride = rng.integers(1, 6, 2).tolist(), rng.integers(1, 5, 2).tolist()
    padding = [tuple(rng.integers(0, length, 2).tolist()) for length in size]
    channels, filters = rng.choice([1, 3, 4, 8, 16, 17, 40, 70], 2).tolist()
    return Windows(
        (int(rng.integers(1, 8)), channels, *rng.integers(5, 24, 2).tolist()), filters, size, stride, padding
    )


def by_xla(windows, images, filters, top):
    convolve = functools.partial(jax.lax.conv_general_dilated, window_strides=windows.stride, padding=windows.padding)
    result, backward = jax.vjp(convolve, images, filters)
    return [result, *backward(top)]


def by_kernel(kernel, is_planar, windows, images, filters, top):
    if not is_planar:
        images = views.channels_first(images.transpose(0, 2, 3, 1))
    return [Correlation(windows.stride, windows.padding).by(kernel, which, images, filters, top) for which in Pass]


def operands_for(windows, draw):
    return [
        draw(shape)
        for shape in (windows.images, (windows.out_channels, windows.images[1], *windows.size), windows.result)
    ]


def passes_of(compute, cases, operands):
    """Those of all cases, from one program."""
    return jax.jit(lambda given: [compute(w, *x) for w, x in zip(cases, given, strict=True)])(operands)


@pytest.fixture
def calls(monkeypatch):
    """The name of each kernel that is traced, with the dtype of its first array."""
    seen, call = [], calling.results_of
    monkeypatch.setattr(
        calling, "results_of", lambda name, *rest: seen.append((name, rest[2].dtype)) or call(name, *rest)
    )
    return seen


@graphless
@pytest.mark.core
def test_all_three_passes_equal_xlas_on_random_shapes(rng, monkeypatch):
    in_pairs = [Windows((3, 5, 21, 18), filters, (7, 4), (3, 1), [(1, 2), (3, 0)]) for filters in (8, 24)]
    cases = [random_windows(rng) for _ in range(16)] + in_pairs
    operands = [operands_for(windows, functools.partial(whole, rng)) for windows in cases]
    expected = passes_of(by_xla, cases, operands)
    monkeypatch.setattr(calling, "threads_for", lambda work, rows: min(rows, 3))
    kernels = [("direct", True), ("direct", False)] + [("onednn", False)] * (os.uname().machine == "x86_64")
    for kernel in kernels:
        assert convolution.library(kernel[0])
        found = passes_of(functools.partial(by_kernel, *kernel), cases, operands)
        for windows, ours, theirs in zip(cases, found, expected, strict=True):
            for which in Pass:
                np.testing.assert_array_equal(ours[which], theirs[which], f"{kernel} {which.name} {windows}")


@graphless
@pytest.mark.core
def test_winograds_passes_equal_xlas_to_rounding_on_random_shapes(rng, monkeypatch):
    def draw():
        channels, filters = rng.choice([16, 32, 48, 80], 2).tolist()
        images = int(rng.integers(1, 8)), channels, *rng.integers(3, 20, 2).tolist()
        return Windows(images, filters, (3, 3), (1, 1), [tuple(rng.integers(0, 4, 2).tolist()) for _ in range(2)])

    cases = [draw() for _ in range(8)]
    operands = [operands_for(windows, functools.partial(whole, rng)) for windows in cases]
    expected = passes_of(by_xla, cases, operands)
    monkeypatch.setattr(calling, "threads_for", lambda work, rows: min(rows, 3))
    assert convolution.library("winograd")
    found = passes_of(functools.partial(by_kernel, "winograd", False), cases, operands)
    for windows, ours, theirs in zip(cases, found, expected, strict=True):
        for a, b in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(a, b, rtol=0, atol=3e-6 * abs(b).max(), err_msg=str(windows))


@graphless
@pytest.mark.parametrize("is_planar", [False, True])
def test_winograd_folds_a_stride_of_half_the_filters_size(is_planar, rng, monkeypatch):
    def draw(channels, stride):
        size = [2 * step for step in stride]
        images = int(rng.integers(1, 6)), channels, *(int(rng.integers(length, 40)) for length in size)
        padding = [tuple(rng.integers(0, length + 1, 2).tolist()) for length in size]
        return Windows(images, int(rng.choice([16, 32, 80])), size, stride, padding)

    def passes(windows, images, filters, top):
        images = images if is_planar else views.channels_first(images.transpose(0, 2, 3, 1))
        by = functools.partial(Correlation(windows.stride, windows.padding).by, "winograd")
        return {which: by(which, images, filters, top) for which in Pass if convolution.fits_winograd(windows, which)}

    shapes = [
        (16, (2, 2)),
        (32, (3, 1)),
        (48, (1, 1)),
        (16, (4, 2)),
        (4, (4, 4)),
        (3, (4, 4)),
        (4, (2, 2)),
        (8, (2, 3)),
    ]
    cases = [draw(*shape) for shape in shapes]
    operands = [operands_for(windows, functools.partial(whole, rng)) for windows in cases]
    expected = passes_of(by_xla, cases, operands)
    monkeypatch.setattr(calling, "threads_for", lambda work, rows: min(rows, 3))
    found = passes_of(passes, cases, operands)
    assert list(map(len, found)) == [3] * 4 + [2] * 4
    for windows, ours, theirs in zip(cases, found, expected, strict=True):
        for which, a in ours.items():
            np.testing.assert_allclose(a, b := theirs[which], rtol=0, atol=1e-5 * abs(b).max(), err_msg=str(windows))


@graphless
@pytest.mark.parametrize(
    ("images", "size", "stride", "kernel"),
    [
        ((8, 4, 20, 20), 3, 1, "direct"),
        ((8, 32, 20, 20), 3, 2, "direct"),
        ((8, 32, 20, 20), 3, 1, "winograd"),
        ((32, 4, 84, 84), 8, 4, "winograd"),
        ((1, 32, 9, 9), 3, 1, "direct"),
        ((8, 32, 20, 20), 5, 1, "onednn" if os.uname().machine == "x86_64" else "direct"),
    ],
)
def test_the_shape_chooses_the_kernel(images, size, stride, kernel):
    assert (
        convolution.kernel_for(Windows(images, 32, (size, size), (stride, stride), [(0, 0)] * 2), Pass.FORWARD)
        == kernel
    )


@graphless
@pytest.mark.parametrize("kernel", ["direct", "onednn", "winograd"])
def test_the_bits_are_the_same_from_run_to_run(kernel, rng, monkeypatch):
    if not convolution.library(kernel):
        pytest.skip("oneDNN is for x86-64")
    monkeypatch.setattr(calling, "threads_for", lambda work, rows: 4)
    windows = Windows((9, 16, 20, 20), 32, (3, 3), (1, 1), [(1, 1)] * 2)
    operands = operands_for(windows, lambda shape: rng.standard_normal(shape, np.float32))
    compute = jax.jit(functools.partial(by_kernel, kernel, False, windows))
    assert len({b"".join(np.asarray(x).tobytes() for x in compute(*operands)) for _ in range(20)}) == 1


@graphless
def test_it_takes_no_more_threads_than_the_rank_has_cores(monkeypatch):
    windows = Windows((64, 4, 84, 84), 32, (8, 8), (4, 4), [(0, 0)] * 2)
    for cores in ({3}, {0, 2, 5}):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, cores=cores: cores)
        assert windows.threads(4) == len(cores)


@graphless
@pytest.mark.core
def test_it_works_under_vmap_in_a_scan_and_under_grad(rng):
    correlation, padding = Correlation((2, 1), [(1, 1), (0, 0)]), [(1, 1), (0, 0)]

    def program(convolve, images, filters):
        def total(filters):
            each = jax.vmap(lambda w: jax.lax.map(lambda x: convolve(x, w), images))(filters)
            return (each**2).sum(), each

        return jax.grad(total, has_aux=True)(filters)

    operands = whole(rng, (3, 2, 4, 7, 6)), whole(rng, (2, 5, 4, 3, 2))
    ours = functools.partial(correlation.compute, Pass.FORWARD)
    theirs = functools.partial(jax.lax.conv_general_dilated, window_strides=(2, 1), padding=padding)
    found, expected = (jax.jit(functools.partial(program, convolve))(*operands) for convolve in (ours, theirs))
    mapped = jax.jit(jax.vmap(lambda w: jax.lax.map(lambda x: ours(x, w), operands[0])))
    assert "accel_opt_direct_convolution" in mapped.lower(operands[1]).as_text()
    for a, b in zip([*found, mapped(operands[1])], [*expected, expected[1]], strict=True):
        np.testing.assert_array_equal(a, b)


MEAN, DEVIATION = np.random.default_rng(1).uniform(20, 200, (2, 3, 19, 18)).astype(np.float32)
DECODINGS = {
    "scaled": lambda xp, x: x / 255,
    "centred": lambda xp, x: x * np.float32(2 / 255) - 1,
    "standardized": lambda xp, x: xp.clip((x - MEAN) / DEVIATION, -1, 2),
    "by channel": lambda xp, x: (x - MEAN[:, :1, :1]) / DEVIATION[:, :1, :1],
    "squared": lambda xp, x: (x / 255) ** 2,
}


@pytest.mark.parametrize(("kernel", "size", "stride"), [("direct", (4, 3), 2), ("winograd", (8, 8), 4)])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", DECODINGS)
def test_bytes_are_read_as_they_are_where_that_is_the_same(
    name, channels_last, kernel, size, stride, rng, calls, monkeypatch
):
    monkeypatch.setattr(convolution, "kernel_for", lambda windows, which: convolution.library(kernel) and kernel)
    frames, w = T.tensor4(dtype="uint8"), T.ftensor4()
    x = (frames.dimshuffle(0, 3, 1, 2) if channels_last else frames).astype("float32")
    y = conv2d(DECODINGS[name](T, x), w, stride=stride, padding=1)
    images, filters = rng.integers(256, size=(5, 3, 19, 18), dtype=np.uint8), whole(rng, (16, 3, *size))
    given = images.transpose(0, 2, 3, 1) if channels_last else images
    found = compile_function([frames, w], [y, lib.grad((y**2).sum() / 2, w)])(given, filters)
    assert calls == [(f"{kernel}_convolution", np.float32 if name == "squared" else np.uint8)] * 2

    floats, windows = (
        DECODINGS[name](np, images.astype(np.float32)),
        Windows(images.shape, 16, size, (stride, stride), [(1, 1)] * 2),
    )
    result, _, slope = by_xla(windows, floats, filters, found[0])
    for ours, theirs in zip(found, (result, slope), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * abs(theirs).max())


@graphless
def test_what_differs_between_images_is_not_taken_for_a_scale(rng, calls):
    frames, gains, w = T.tensor4(dtype="uint8"), T.fvector(), T.ftensor4()
    images, filters = rng.integers(4, size=(2, 1, 3, 3), dtype=np.uint8), whole(rng, (1, 1, 3, 3))
    convolve = compile_function([frames, gains, w], conv2d(frames * gains[:, None, None, None], w))
    expected = (images * filters).sum(axis=(1, 2, 3)) * [2, 5]
    np.testing.assert_array_equal(convolve(images, [2, 5], filters).ravel(), expected)
    assert calls == [("direct_convolution", np.float32)]


@pytest.mark.parametrize(("kernel", "channels", "stride"), [("direct", 5, 2), ("winograd", 32, 1), ("winograd", 16, 2)])
def test_a_relu_between_convolutions_is_done_within_them(kernel, channels, stride, rng, monkeypatch):
    """Its input is 0 in places, and its bias positive, which must not reach the padding."""
    monkeypatch.setattr(calling, "threads_for", lambda work, most: min(most, 2))
    monkeypatch.setattr(convolution, "kernel_for", lambda windows, which: convolution.library(kernel) and kernel)
    given, call = [], calling.results_of
    monkeypatch.setattr(calling, "results_of", lambda *all_: given.append(len(all_) - 3) or call(*all_))
    x, bias, w = T.ftensor4(), T.fvector(), T.ftensor4()
    z = x.dimshuffle(0, 3, 1, 2) + bias.dimshuffle("x", 0, "x", "x")
    y = conv2d(T.switch(z > 0, z, 0), w, stride=stride, padding=1)
    operands = (
        whole(rng, (3, 9, 14, channels)),
        abs(whole(rng, channels)),
        whole(rng, (16, channels, 2 + stride, 2 + stride)),
    )
    found = compile_function([x, bias, w], [y, *lib.grad((y**2).sum() / 2, [x, bias, w])])(*operands)
    assert sorted(given) == [2, 3, 3, 4]  # The plain gradient is traced too, and then dropped.

    def plain(x, bias, w):
        rectified = jax.nn.relu(x + bias).transpose(0, 3, 1, 2)
        return jax.lax.conv(rectified, w, (stride, stride), [(1, 1)] * 2)

    result, backward = jax.vjp(plain, *operands)
    for ours, theirs in zip(found, [result, *backward(result)], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * abs(theirs).max())


@graphless
def test_max_pooling_equals_numpys_with_ties_and_nan(rng, calls):
    x, outputs = T.ftensor4(), []
    for size, stride, padding in [(2, 2, 0), (3, 2, 1), ((3, 2), (1, 3), (2, 1))]:
        y = pool2d(x, size, stride=stride, padding=padding)
        outputs += [y, lib.grad(None, x, known_grads={y: T.arange(y.size, dtype="float32").reshape(y.shape)})]
    images = whole(rng, (3, 21, 7, 8)) - 5
    images[1, [2, 20], 3, 4] = np.nan
    found = compile_function([x], outputs)(images)
    assert len(calls) == 6
    for ours, theirs in zip(found, library_function([x], outputs)(images), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("has_compiler", [True, False])
def test_a_residual_networks_gradient_is_that_of_plain_jax(has_compiler, rng, calls, monkeypatch):
    if not has_compiler:
        monkeypatch.setattr(calling, "library", lambda *_: None)
        monkeypatch.setattr(convolution, "library", lambda _: None)
    settings = NetworkSettings(conv="impala", conv_activation="elu")
    network = Convolutions("net", Part("", (13, 18, 3), "last"), settings, rng, 1.0, None)
    x, params = T.ftensor4(), network.get_params()
    images, loss = rng.standard_normal((2, 13, 18, 3), np.float32), (network(x) ** 2).sum()
    found = compile_function([x], [loss, *lib.grad(loss, params)])(images)
    assert bool(calls) == has_compiler and len(params) == 30 and network.size == 2 * 3 * 32

    def reference(weights):
        weights, x = iter(weights), images.transpose(0, 3, 1, 2)

        def conv(x):
            return jax.lax.conv(x, next(weights), (1, 1), "SAME") + next(weights)[:, None, None]

        for _ in range(3):
            edges = [(0, 0), (0, 0), (1, 1), (1, 1)]
            x = jax.lax.reduce_window(conv(x), -np.inf, jax.lax.max, (1, 1, 3, 3), (1, 1, 2, 2), edges)
            for _ in range(2):
                x += conv(jax.nn.elu(conv(jax.nn.elu(x))))
        return jnp.sum(jax.nn.elu(x) ** 2)

    value, slopes = jax.jit(jax.value_and_grad(reference))([param.get_value() for param in params])
    for ours, theirs in zip(found, [value, *slopes], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * abs(theirs).max())
