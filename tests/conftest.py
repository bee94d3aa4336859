import os
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

import accel_opt  # noqa: F401  (sets Aesara's flags before any test imports it)
from accel_opt.sync import placement

# Parallel workers get cores of their own: XLA's threads spin, and crawl when they have to compete.
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    everyone = [placement.allowed_cores()] * int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    placement.pin(placement.cores_for(int(worker.removeprefix("gw")) % len(everyone), everyone))

# Python runs this folder's sitecustomize.py in every process that a test starts.
_START_UP = Path(__file__).parent / "start_up"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_START_UP)]))
runpy.run_path(str(_START_UP / "sitecustomize.py"))

# Recent GPUs multiply float32 as TF32, which is too coarse for comparisons with a reference.
jax.config.update("jax_default_matmul_precision", "highest")


def pytest_collection_modifyitems(items):
    """Workers take a file at a time. With the short ones last, neither waits long for the other at the end."""
    items.sort(key=lambda item: item.path.parent.name in ("fuzz", "graph", "nn"))


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory):
    """Runs keep compiled programs, and must not find or leave any in the user's own cache.

    Many tests compile the same program, so this process keeps all of its own. Its cache has no limit: under one, JAX
    reads every entry whenever it adds one, which with 2,000 of them takes 0.2 s.
    """
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="module", autouse=True)
def _cache_in_use(compile_cache):
    """JAX goes by the settings that it first found, and the last module may have had others."""
    reset_cache()


@pytest.fixture
def rng():
    return np.random.default_rng(0)
