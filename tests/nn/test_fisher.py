import numpy as np
import pytest

import accel_opt as ao
from accel_opt import nn
from accel_opt.graph import RandomStream, T, lib

ROWS = 40_000


def second_moments(loss, head, values, arrays):
    d = np.column_stack(ao.compile_function([head, values], lib.grad(loss, [head, values]))(*arrays)) * ROWS
    return d.T.astype(float) @ d / ROWS


@pytest.mark.parametrize("discrete", [True, False])
def test_the_gradients_second_moment_is_the_fisher_matrix(discrete):
    head, values, p = T.fmatrix(), T.fvector(), np.array([0.2, 0.8])
    policy = nn.Categorical(head) if discrete else nn.DiagonalGaussian(head, np.log(np.float32([1, 2])))
    loss = nn.fisher_loss(policy, values, noise=RandomStream(0))
    # In float32, ξ would vanish beside these values.
    found = second_moments(loss, head, values, [np.tile(np.log(p), (ROWS, 1)), np.full(ROWS, 1e9)])
    expected = np.diag([0, 0, 4.0])
    expected[:2, :2] = np.diag(p) - np.outer(p, p) if discrete else np.diag([1, 1 / 4])
    np.testing.assert_allclose(found, expected, rtol=0.04, atol=0.04)


def test_given_noise_is_used():
    logits, values, gumbel, xi = T.fmatrix(), T.fvector(), T.fmatrix(), T.fvector()
    loss = nn.fisher_loss(nn.Categorical(logits), values, noise=(gumbel, xi))
    found = ao.compile_function([logits, values, gumbel, xi], loss)(np.log([[0.2, 0.8]]), [5], [[9, 0]], [3])
    assert found == pytest.approx(np.log(0.2) - 9)
    with pytest.raises(TypeError, match="or a pair"):
        nn.fisher_loss(nn.Categorical(logits), values, noise=gumbel)
