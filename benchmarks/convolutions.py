"""Each pass of single convolutions on one core: by XLA, by oneDNN, and by our direct and Winograd kernels.

The rule by which accel-opt chooses among the last three follows from this table. All get float32 images with their
channels last, which is the layout that oneDNN is fastest in. Rates count the multiplications of the direct method.
"""

import argparse
import functools
import math
import os
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from accel_opt.graph import cpu, views
from accel_opt.graph.kernels import convolution
from accel_opt.graph.kernels.windows import Pass, Windows, channels_last
from accel_opt.graph.rules.correlation import Correlation

# Channels in, the images' side, channels out, size, stride and padding.
LAYERS = {
    "Nature 1": (4, 84, 32, 8, 4, 0),
    "Nature 2": (32, 20, 64, 4, 2, 0),
    "Nature 3": (64, 9, 64, 3, 1, 0),
    "small 1": (4, 84, 16, 8, 4, 0),
    "small 2": (16, 20, 32, 4, 2, 0),
    "IMPALA 1": (4, 84, 16, 3, 1, 1),
    "IMPALA 2": (16, 42, 16, 3, 1, 1),
    "IMPALA 3": (32, 21, 32, 3, 1, 1),
    "MinAtar": (4, 10, 16, 3, 1, 0),
    "odd": (24, 15, 40, 5, 2, 2),
    "1 x 1": (64, 16, 128, 1, 1, 0),
    "64 wide": (64, 16, 64, 3, 1, 1),
    "128 wide": (128, 14, 128, 3, 1, 1),
    "256 wide": (256, 8, 256, 3, 1, 1),
    "512 wide": (512, 4, 512, 3, 1, 1),
}
TURNS = 7


def contenders(windows: Windows, which: Pass) -> dict[str, Callable[[], Any]]:
    rng, correlation = np.random.default_rng(0), Correlation(windows.stride, windows.padding)
    shapes = channels_last(windows.images), (windows.out_channels, windows.images[1], *windows.size)
    arrays = [jax.device_put(rng.standard_normal(s, np.float32)) for s in (*shapes, channels_last(windows.result))]

    def compute(kernel: Any, images: Any, filters: Any, top: Any) -> Any:
        operands = [views.channels_first(images), filters, views.channels_first(top)]
        result = correlation.by(kernel, which, *operands)
        return result if which == Pass.FILTER_GRAD else views.channels_last(result)

    kernels = {"XLA": None, "oneDNN": "onednn", "direct": "direct"}
    kernels |= {"Winograd": "winograd"} if convolution.fits_winograd(windows, which) else {}
    options = cpu.compiler_options(convolves=True)
    return {
        name: functools.partial(jax.jit(functools.partial(compute, kernel), compiler_options=options), *arrays)
        for name, kernel in kernels.items()
        if kernel is None or convolution.library(kernel)  # type: ignore[arg-type]
    }


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call().block_until_ready()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--layers", nargs="+", choices=list(LAYERS), default=list(LAYERS))
    options = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    print(f"GFLOP/s by XLA / oneDNN / direct / Winograd, at batch {options.batch}. The one in use is bold.\n")
    print("| Layer | Shape | Forward | Images' gradient | Filters' gradient |\n|---|---|---|---|---|")
    for name in options.layers:
        channels, side, filters, size, stride, padding = LAYERS[name]
        geometry = (size, size), (stride, stride), [(padding, padding)] * 2
        windows, cells = Windows((options.batch, channels, side, side), filters, *geometry), []
        for which in Pass:
            calls = contenders(windows, which)
            for call in calls.values():  # The work is equal only if the results are.
                expected = calls["XLA"]()
                np.testing.assert_allclose(call(), expected, atol=1e-4 * abs(expected).max())
            best = np.min([[seconds(call) for call in calls.values()] for _ in range(TURNS)], axis=0)
            rates = 2e-9 * math.prod(windows.result) * channels * size**2 / best
            used = convolution.kernel_for(windows, which) or "xla"
            each = (
                f"**{rate:.0f}**" if who.lower() == used else f"{rate:.0f}"
                for who, rate in zip(calls, rates, strict=True)
            )
            cells.append(" / ".join(each))
        print(f"| {name} | {channels}×{side}², {filters}×{size}/{stride} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
