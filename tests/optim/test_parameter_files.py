import os

import numpy as np
import pytest
import safetensors.numpy

from accel_opt.graph import lib
from accel_opt.optim.parameter_files import load_parameters, save_parameters
from tests.optim.problems import Regression, batches
from tests.ranks import ROOT


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "net.safetensors"


def test_values_go_by_name_and_not_by_position(path):
    saved, loaded = Regression(seed=0), Regression(seed=1)
    saved.params[0].set_value(np.asfortranarray(saved.initial[0]), borrow=True)
    save_parameters(path, saved)
    assert load_parameters(path, loaded.params[::-1]) == ["b2", "w2", "b1", "w1"]
    np.testing.assert_array_equal(loaded.values(), saved.values())
    np.testing.assert_array_equal(safetensors.numpy.load_file(path)["w1"], saved.initial[0])


def test_parameters_on_the_device_are_saved_and_loaded(path):
    problem, [batch] = Regression(), batches(1)
    optimizer = problem.optimizer(update_method="sgd", shared_variables="device")
    optimizer.optimize(batch)
    save_parameters(path, problem)
    results = [optimizer.optimize(batch) for _ in range(2)]
    load_parameters(path, problem)
    assert optimizer.optimize(batch) == results[0] != results[1]


def test_a_subset_other_names_and_missing_ones(path):
    saved, other = Regression(seed=0), Regression(seed=1, dtype="float64", names=("w1", None, "new", "new"))
    save_parameters(path, saved)
    w1, b1, w2, _ = other.params
    with pytest.raises(ValueError, match="lacks new. It holds b1, b2, w1, w2. Pass allow_missing"):
        load_parameters(path, [w1, w2])
    assert load_parameters(path, {"w1": w1, "b1": b1, "new": w2}, allow_missing=True) == ["w1", "b1"]
    for param, expected in zip(other.params, [*saved.initial[:2], *other.initial[2:]], strict=True):
        np.testing.assert_array_equal(param.get_value(), expected)
    with pytest.raises(ValueError, match="lacks new"):
        load_parameters(path, [w2], allow_missing=True)


@pytest.mark.parametrize(
    ("names", "message"), [(("a", None, "c", "d"), "1 has no name"), (("a", "b", "c", "a"), "Two .* named 'a'")]
)
def test_names_must_be_there_and_distinct(path, names, message):
    with pytest.raises(ValueError, match=message):
        save_parameters(path, Regression(names=names))
    assert not path.exists()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (safetensors.numpy.save({"w": np.ones(2), "n": np.ones(3, int)}), r"n in .* shape \(3,\), but .* \(\)"),
        (safetensors.numpy.save({"w": np.ones(2), "n": np.array(0.5)}), "is float64, which a variable of int64"),
        (safetensors.numpy.save({"w": np.ones(2), "n": np.array(1)})[:-1], "damaged"),
        (safetensors.numpy.save({"w": np.ones(2)}, {"accel_opt.parameters": "2"}), "has format 2"),
    ],
    ids=["shape", "dtype", "cut short", "later format"],
)
def test_a_file_that_does_not_fit_changes_nothing(tmp_path, data, message):
    w, n = lib.shared(np.zeros(2, "float32"), "w"), lib.shared(np.int64(0), "n")
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        load_parameters(tmp_path / "file", [w, n])
    assert not w.get_value().any()


def test_a_failed_save_leaves_the_earlier_file(path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    save_parameters(path, Regression(seed=0))
    earlier = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        save_parameters(path, Regression(seed=1))
    assert path.read_bytes() == earlier and list(path.parent.iterdir()) == [path]


def test_format_1_opens():
    w = lib.shared(np.zeros((2, 3), "float32"), "w")
    load_parameters(ROOT / "tests/fixtures/parameters_1.safetensors", [w])
    assert w.get_value().tolist() == [[0, 1, 2], [3, 4, 5]]
