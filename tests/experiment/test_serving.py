"""`accel-opt serve` and `train --connect`, as separate processes on loopback."""

import contextlib
import json
import os
import re
import signal

import numpy as np
import pytest
from click.testing import CliRunner

from accel_opt.cli import main
from accel_opt.experiment.checkpoints import SaveError
from accel_opt.experiment.loading import load_config
from accel_opt.experiment.run_folder import RunFolder
from accel_opt.experiment.serving import ServedRun
from tests import ranks

pytestmark = pytest.mark.graphless

SMALL = ["a3c_cartpole", "network.hidden=[8]", "eval.episodes=2", "log.every_steps=200"]


@pytest.fixture
def start(tmp_path):
    """Starts a command, and returns its process and its first line once it has printed that."""
    with contextlib.ExitStack() as stack:

        def start(command, name, *options, **variables):
            arguments = ["-m", "accel_opt", command, *SMALL, *options, "--out", tmp_path / name]
            process = stack.enter_context(ranks.started(None, *arguments, **variables))
            return process, process.stdout.readline()

        yield start


def address_in(line):
    return re.search(r"tcp://127\.0\.0\.1:\d+", line)[0]


def test_the_run_finishes_and_says_so_when_one_of_three_workers_is_killed(start, tmp_path):
    budget = "total_steps=12_000"
    server, line = start("serve", "server", budget)
    workers = []
    for name in "abc":  # Each is paused once it has joined, so that none uses up the budget alone.
        worker, _ = start("train", name, budget, "--connect", address_in(line))
        os.kill(worker.pid, signal.SIGSTOP)
        workers.append(worker)
    for worker in workers:
        os.kill(worker.pid, signal.SIGCONT)
    workers[1].kill()
    output, _ = server.communicate(timeout=120)
    assert server.returncode == 0 and "3 joined, 2 finished, 1 lost" in output, output
    assert [worker.wait(60) for worker in workers] == [0, -signal.SIGKILL, 0]
    summary = json.loads((tmp_path / "server/summary.json").read_text())
    assert (summary["status"], summary["workers_lost"]) == ("done", 1)
    assert summary["steps"] >= 12_000 and summary["updates"] >= 300 and summary["eval_return_mean"] > 0

    saved = RunFolder(tmp_path / "server").checkpoints.latest().read("team")
    again = ServedRun(
        load_config(SMALL[0], [*SMALL[1:], "total_steps=1e6"]), "", tmp_path / "server", "tcp://127.0.0.1:0", None
    )
    with again._server as extended:
        assert extended.summary().tally == summary["steps"] and extended.summary().steps == summary["updates"]
        np.testing.assert_equal(again._centre.state(), saved)
        assert saved["optimizer/rmsprop/accumulator/0:actor.dense0.W"].all()


def test_keys_admit_a_worker_which_fails_when_the_server_is_killed(start, tmp_path):
    assert CliRunner().invoke(main, ["keys", str(tmp_path / "keys")]).exit_code == 0
    keys = ["--keys", tmp_path / "keys"]
    server, line = start("serve", "server", *keys)
    stranger, refusal = start("train", "stranger", "--connect", address_in(line), ACCEL_OPT_TIMEOUT=5)
    assert stranger.wait(60) != 0 and "key" in refusal, refusal
    other, refusal = start("train", "other", "total_steps=7", "--connect", address_in(line), *keys)
    assert "total_steps=7" in refusal + other.communicate(timeout=60)[0] and other.returncode != 0
    worker, greeting = start("train", "worker", "--connect", address_in(line), *keys, ACCEL_OPT_TIMEOUT=5)
    assert greeting.startswith("Training")
    server.kill()
    output, _ = worker.communicate(timeout=60)
    assert worker.returncode != 0 and address_in(line) in output
    assert json.loads((tmp_path / "worker/summary.json").read_text())["status"] == "failed"


def test_a_server_whose_last_rows_find_no_room_says_so_and_records_it(tmp_path):
    run = ServedRun(load_config(SMALL[0], SMALL[1:]), "", tmp_path, "tcp://127.0.0.1:0", None)
    (log := tmp_path / "metrics.jsonl").unlink()
    log.symlink_to("/dev/full")
    run.folder.log({"steps": 0})
    run._server.stop()
    with pytest.raises(SaveError, match="Cannot save.*No space"):
        run.serve()
    assert run.folder.summary()["status"] == "failed" and not run.folder.is_running()
