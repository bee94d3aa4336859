"""The moments of a rollout's observations."""

import jax
import numpy as np
import pytest

from accel_opt.rl.normalization import pooled

pytestmark = pytest.mark.graphless


def moments(rows):
    return pooled(None, None, rows, [1])[1][1:]


@pytest.mark.parametrize("shape", [(5,), (4, 40, 40)])
def test_they_are_numpys_also_far_from_zero(shape, rng):
    frames = rng.integers(256, size=(500, *shape), dtype=np.uint8)
    for rows in (frames, np.float32(1e4) + frames / np.float32(16)):
        mean, variance = jax.jit(moments)(rows)
        np.testing.assert_allclose(mean, rows.mean(axis=0, dtype=float), rtol=1e-5)
        np.testing.assert_allclose(variance, rows.var(axis=0, dtype=float), rtol=1e-4)


def test_frames_are_not_copied_as_floats():
    frames = jax.ShapeDtypeStruct((500, 4, 40, 40), np.uint8)
    assert jax.jit(moments).lower(frames).compile().memory_analysis().temp_size_in_bytes < frames.size / 10
