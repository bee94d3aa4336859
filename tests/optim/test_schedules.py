import jax
import numpy as np
import optax
import pytest

from accel_opt import schedules as s
from accel_opt._count import Count

pytestmark = pytest.mark.graphless


@pytest.mark.parametrize(
    ("ours", "reference"),
    [
        (s.constant(0.5), lambda step: 0.5),
        (s.linear(steps=10, start=2, end=1, begin=3), optax.linear_schedule(2, 1, 10, 3)),
        (s.polynomial(steps=10, power=2, end=0.1), optax.polynomial_schedule(1, 0.1, 2, 10)),
        (s.exponential(steps=10, end=0.01, begin=2), optax.exponential_decay(1, 10, 0.01, 2, end_value=0.01)),
        (s.half_life(steps=4, begin=2), optax.exponential_decay(1, 4, 0.5, 2)),
        (s.cosine(steps=10, end=0.2), optax.cosine_decay_schedule(1, 10, 0.2)),
        (
            s.piecewise_constant(boundaries=[3, 9], values=[1, 0.5, 2]),
            lambda n: 1 if n < 3 else 0.5 if n < 9 else 2,
        ),
        (
            s.product(s.warmup(steps=4), s.cosine(steps=8, begin=4)),
            optax.warmup_cosine_decay_schedule(0, 1, 4, 12),
        ),
        (s.minimum(s.warmup(steps=4), s.constant(0.5)), lambda step: min(step / 4, 0.5)),
    ],
)
def test_values(ours, reference):
    assert [ours(n) for n in range(20)] == pytest.approx([float(reference(n)) for n in range(20)], abs=1e-6)
    assert ours(-5) == ours(0)
    steps, expected = np.arange(20, dtype=np.int32), [ours(n) for n in range(20)]
    traced = jax.jit(jax.vmap(lambda n: (ours(n), ours(Count(0 * n, n)))))(steps)
    np.testing.assert_allclose([ours(steps), *traced], [expected] * 3, atol=1e-6)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="steps must be positive"):
        s.linear(steps=0)
    with pytest.raises(ValueError, match="rising boundaries"):
        s.piecewise_constant(boundaries=[5, 2], values=[1, 2, 3])
    with pytest.raises(ValueError, match="positive start and end"):
        s.exponential(steps=5, end=0)
