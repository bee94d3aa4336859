"""Arguments in lasting buffers as on CPU, and passed as they are, as on a GPU."""

import concurrent.futures

import numpy as np
import pytest

import accel_opt as ao
from accel_opt.graph import T, cpu

pytestmark = [pytest.mark.device, pytest.mark.graphless]


@pytest.fixture(autouse=True, params=["this device's way", "a GPU's way"])
def route(request, monkeypatch):
    if request.param == "a GPU's way":
        monkeypatch.setattr(cpu, "in_use", lambda: False)


def test_every_dtype_and_size_arrives_and_returns_whole(rng):
    def arrays():
        return [
            rng.random(3) < 0.5,
            rng.integers(256, size=(3, 7), dtype=np.uint8),
            rng.integers(-999, 999, size=5, dtype=np.int16)[::-2],
            np.array(-(2**40) - rng.integers(99)),
            np.array([np.nan, -0.0, rng.random()], np.float32),
            rng.random((2, 3)).T,
            np.zeros((0, 2), np.float32),
            rng.random(2).astype(np.complex64),
            rng.random(600_000, np.float32),
        ]

    first, second = arrays(), arrays()
    inputs = [T.TensorType(array.dtype.name, shape=(None,) * array.ndim)() for array in first]
    function = ao.compile_function(inputs, [*inputs, inputs[3] + inputs[1].sum().astype("int64")])
    for given, results in [(given, function(*given)) for given in (first, second)]:
        for result, expected in zip(results, [*given, given[3] + int(given[1].sum())], strict=True):
            np.testing.assert_array_equal(result, expected, strict=True)
            assert result.flags.writeable


def test_threads_do_not_see_each_others_arguments():
    x = T.fmatrix()
    function = ao.compile_function([x], T.dot(x, x).mean() / 64)
    function(np.zeros((64, 64)))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: function(np.full((64, 64), n % 16)), range(400)))
    assert results == [(n % 16) ** 2 for n in range(400)]
