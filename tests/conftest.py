import os

import jax
import numpy as np
import pytest

import accel_opt  # noqa: F401  (sets Aesara's flags before any test imports it)
from accel_opt.sync import placement

# Parallel workers get cores of their own: XLA's threads spin, and crawl when they have to compete.
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    everyone = [placement.allowed_cores()] * int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    placement.pin(placement.cores_for(int(worker.removeprefix("gw")) % len(everyone), everyone))

# Recent GPUs multiply float32 as TF32, which is too coarse for comparisons with a reference.
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory):
    """Runs keep compiled programs, and must not find or leave any in the user's own cache."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def rng():
    return np.random.default_rng(0)
