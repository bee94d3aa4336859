"""A server that runs by itself, with workers and servers that get killed."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import accel_opt as ao
from tests import ranks
from tests.optim.problems import linear

WORKER = """
import sys, time
import accel_opt as ao
from tests.optim.problems import linear

w, optimizer = linear(size=4, strategy=ao.Async(connect=sys.argv[1], keys=sys.argv[2]))
optimizer.optimize([[1]])
print("worker", optimizer.worker, "at", optimizer.tally(1), flush=True)
time.sleep(200)
"""
SERVER = """
import numpy as np, accel_opt as ao

server = ao.ParameterServer([np.zeros(4, "float32")], update_method="sgd")
print("at", server.address, flush=True)
server.run()
"""

pytestmark = pytest.mark.aesara


@contextlib.contextmanager
def running(server, *arguments, **options):
    with ThreadPoolExecutor() as pool:
        try:
            yield pool.submit(server.run, *arguments, **options)
        finally:
            server.stop()


def line_from(process):
    return next(line for line in process.stdout if "at " in line).split()


def test_with_one_of_three_workers_killed_the_run_finishes_and_says_so(tmp_path):
    keys, reports = ao.create_keys(tmp_path / "keys"), []
    server = ao.ParameterServer([np.full(4, 100, "float32")], update_method="sgd", keys=keys, until_tally=20)
    strategy = ao.Async(connect=server.address, keys=keys)
    with running(server, reports.append, every=0) as run:
        early_w, early = linear(size=4, strategy=strategy)
        assert early_w.get_value().tolist() == [100] * 4
        with ranks.started(None, "-c", WORKER, server.address, keys) as doomed:
            assert line_from(doomed) == ["worker", "1", "at", "1"]
            doomed.kill()
        late_w, late = linear(size=4, strategy=strategy, shared_variables="device")
        with early, late:
            while early.tally(0) < 20:
                for optimizer in (early, late):
                    optimizer.optimize([[1]])
                    optimizer.tally(1)
        vector, summary = run.result(timeout=60)
    assert vector.tolist() == early_w.get_value().tolist() == late_w.get_value().tolist() == [79] * 4
    assert (summary.joined, summary.finished, summary.lost, summary.live) == (3, 2, 1, 0)
    assert (summary.pushes, summary.tally, summary.staleness.max, late.worker) == (21, 21, 1, 2)
    assert reports[0].pushes == 0 and reports[-1] == summary


def test_with_the_server_killed_a_worker_raises_within_the_time_out(monkeypatch):
    with ranks.started(None, "-c", SERVER) as server:
        address = line_from(server)[-1]
        monkeypatch.setenv("ACCEL_OPT_TIMEOUT", "2")
        _, optimizer = linear(size=4, strategy=ao.Async(connect=address))
        optimizer.optimize([[1]])
        server.kill()
    start = time.monotonic()
    with pytest.raises(ao.RankError, match="did not answer within 2 s. It has probably died"), optimizer:
        optimizer.optimize([[1]])
    assert time.monotonic() - start < 10


def test_a_worker_without_the_key_or_with_another_rule_is_turned_away(tmp_path):
    keys = ao.create_keys(tmp_path)
    server = ao.ParameterServer([np.zeros(4, "float32")], update_method="adam", keys=keys)
    with running(server) as run:
        with pytest.raises(ao.RankError, match="turned this worker away. It probably requires keys"):
            linear(size=4, update_method="adam", strategy=ao.Async(connect=server.address))
        strategy = ao.Async(connect=server.address, keys=keys)
        with pytest.raises(ao.RankError, match=r"which has: .*Adam\(.*This worker has: .*Sgd\("):
            linear(size=4, strategy=strategy)
        with pytest.raises(ao.RankError, match=r"shapes \[\(4,\)\].*shapes \[\(2, 2\)\]"):
            linear(size=(2, 2), update_method="adam", strategy=strategy)
    assert run.result()[1].joined == 0
    with pytest.raises(RuntimeError, match="server is closed"):
        server.run()


def test_a_worker_restores_the_servers_state_and_flushes_its_trailing_steps():
    options = {"update_method": "adam", "update_method_args": {"beta1": 0.5}}
    _, alone = linear(size=4, **options)
    server = ao.ParameterServer([np.ones(4, "float32")], strategy=ao.Async(sync_period=5), until_tally=1, **options)
    with running(server) as run:
        _, worker = linear(size=4, strategy=ao.Async(connect=server.address, sync_period=5), **options)
        alone.optimize([[3]])
        worker.load_state_dict(alone.state_dict())
        for optimizer in (alone, worker):
            with optimizer:
                optimizer.tally(1)
                optimizer.optimize_many([[[1], [-7]]])
        vector, summary = run.result(timeout=60)
    np.testing.assert_allclose(vector, alone.state_dict()["params/0:w"], rtol=1e-6)
    assert (summary.pushes, summary.steps) == (1, 3)


@pytest.mark.parametrize(
    ("parameters", "options", "message"),
    [
        (np.zeros(3), {}, "must be a list of arrays"),
        ([np.zeros(3), np.zeros(3, "float32")], {}, "all float32 or all float64"),
        ([np.zeros(3)], {"update_method": print}, "built-in rule's name"),
        ([np.zeros(3)], {"strategy": "async"}, "must be an Async object"),
    ],
)
def test_bad_arguments(parameters, options, message):
    with pytest.raises(TypeError, match=message):
        ao.ParameterServer(parameters, **{"update_method": "sgd"} | options)
