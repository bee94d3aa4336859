"""What is kept of a function that is called with many shapes."""

import jax
import jax.extend.backend
import numpy as np
import pytest

import accel_opt as ao
from accel_opt.graph import T
from accel_opt.graph.compiled import compiled


@pytest.mark.graphless
@pytest.mark.parametrize("kind", ["graph", "pure"])
def test_only_the_latest_shapes_keep_their_programs(kind, monkeypatch):
    monkeypatch.setattr("accel_opt.graph.compiled._FEW_SHAPES", 1)
    monkeypatch.setattr("accel_opt.graph.compiled._MOST_SHAPES", 2)
    x, backend, lengths = T.fvector(), jax.extend.backend.get_backend(), [1, 2, 3, 4, 2, 5]
    total = ao.compile_function([x], x.sum()) if kind == "graph" else compiled(lambda x: x.sum())
    assert total(np.ones(1, "float32")) == 1
    before = len(backend.live_executables())
    assert [float(total(np.ones(n, "float32"))) for n in lengths] == lengths
    assert len(backend.live_executables()) <= before + 1
