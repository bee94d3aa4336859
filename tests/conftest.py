import jax
import numpy as np
import pytest

import accel_opt  # noqa: F401  (sets Aesara's flags before any test imports it)

# Recent GPUs multiply float32 as TF32, which is too coarse for comparisons with a reference.
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture
def rng():
    return np.random.default_rng(0)
