"""A job in which one rank goes wrong ends soon, says why, and leaves nothing behind."""

import itertools
import os
import re
import time
from pathlib import Path

import pytest

from accel_opt.sync import waiting
from accel_opt.sync.waiting import poll
from tests import ranks
from tests.chaos import processes
from tests.chaos.switchboard import HOME

pytestmark = pytest.mark.graphless

SCRIPT = """
import os, re, signal, sys, time
import numpy as np
from accel_opt.sync import world
from accel_opt.sync.allreduce import AllReduce

import jax  # Slow, so before the waits, whose time-out may be short.

w, transport = world(), os.environ.get("TRANSPORT", "auto")
if transport == "xla":
    from accel_opt.sync.transports.xla import mesh_of

    mesh = mesh_of(w)
    psum = mesh.jit(mesh.total, "the gradient all-reduce")

    def add(values):
        psum(values).block_until_ready()

else:
    if transport == "hierarchical":
        w._divide(w._comm.Split(w.rank // 2))
    add = AllReduce(w, 4, "float32", "the gradient all-reduce", transport=transport)
segments = re.findall(r"/dev/shm/\\S+", open("/proc/self/maps").read())
sys.stdout.write(f"pid={{os.getpid()}} at={{time.time()}} {{' '.join(segments)}}\\n")
sys.stdout.flush()
add(np.ones(4, "float32"))
w._watch.timeout = float(os.environ.get("SHORT_TIMEOUT", w._watch.timeout))
if w.rank == 1:
    {faulty}
else:
    {others}
"""
WAIT = 'add(np.ones(4, "float32"))'


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    ("faulty", "others", "message"),
    [
        ("raise KeyError('lost')", WAIT, "rank 1 raised KeyError: 'lost'"),
        ("sys.exit(3)", WAIT, "rank 1 exited with status 3"),
        ("sys.exit(3)", "time.sleep(100)", "rank 1 exited with status 3"),
        ("raise SystemExit(3)", WAIT, "rank 1 exited while rank . waited for it in the gradient all-reduce"),
        ("pass", "w.barrier()", "rank 1 exited while rank . waited for it in barrier"),
        ("os.kill(os.getpid(), signal.SIGKILL)", WAIT, "(?i)killed|signal 9"),
        ("time.sleep(100)", WAIT, "timed out after 3 s in the gradient all-reduce"),
        ("w.barrier()", WAIT, "timed out after 3 s in (barrier|the gradient all-reduce)"),
        (
            "w.barrier()",
            "w.gather(1, name='scores')",
            "is in (barrier|scores) while rank . is in (barrier|scores)",
        ),
    ],
)
def test_the_job_ends(faulty, others, message):
    timeout = 3 if "timed out" in message else 60
    assert_ends(3, faulty, others, message, ACCEL_OPT_TIMEOUT=timeout)


FAULTS = {
    "exits": ("pass", "rank 1 exited while rank . waited for it in the gradient all-reduce"),
    "hangs": ("time.sleep(100)", "timed out after 1 s in the gradient all-reduce"),
    "fails": ("sys.exit(3)", "rank 1 exited with status 3"),
    "is killed": ("os.kill(os.getpid(), signal.SIGKILL)", "(?i)killed|signal 9|ending the job"),
}
# scripts/test-transports asks for every pair.
SOME = [("xla", "exits"), ("xla", "hangs"), ("hierarchical", "exits")]
ALL = list(itertools.product(["xla", "hierarchical", "mpi"], FAULTS))


@pytest.mark.parametrize(("transport", "fault"), ALL if os.environ.get("TEST_ALL_FAULTS") else SOME)
def test_the_job_ends_on_every_transport(transport, fault):
    faulty, message = FAULTS[fault]
    size, timeout = 3 if transport == "hierarchical" else 2, 1 if fault == "hangs" else 60
    assert_ends(size, faulty, WAIT, message, TRANSPORT=transport, SHORT_TIMEOUT=timeout)


def assert_ends(size, faulty, others, message, **variables):
    status, output = ranks.run_code(size, SCRIPT.format(faulty=faulty, others=others), **variables)
    assert status != 0
    assert re.search(message, output), output
    assert time.time() - max(map(float, re.findall(r"at=(\S+)", output))) < 10
    assert not [name for name in re.findall(r"/dev/shm/\S+", output) if Path(name).exists()]
    pids, deadline = re.findall(r"pid=(\d+)", output), time.time() + 2
    while any(map(is_running, pids)) and time.time() < deadline:
        time.sleep(0.05)
    assert len(pids) == size and not any(map(is_running, pids))


def test_ranks_may_finish_at_different_times_and_catch_an_exit():
    caught = "\n    ".join(["try: sys.exit(3)", "except SystemExit as stop: assert stop.code == 3", "sys.exit(0)"])
    script = SCRIPT.format(faulty=caught, others="time.sleep(1); print('finished')")
    status, output = ranks.run_code(2, script)
    assert (status, "finished" in output) == (0, True), output


def test_a_signal_handler_runs_during_a_wait():
    alarm = f"signal.signal(signal.SIGALRM, lambda *_: sys.exit(7)); signal.alarm(1); {WAIT}"
    status, output = ranks.run_code(2, SCRIPT.format(faulty=alarm, others="time.sleep(100)"))
    assert status != 0 and "rank 1 exited with status 7" in output


LATE = """
import os, time
from accel_opt.sync import waiting, world

waiting._START_UP = 0
if os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "1":
    time.sleep(100)
world()
"""


@pytest.mark.parametrize("killed", [False, True])
def test_a_rank_that_never_starts_mpi_ends_the_job_and_no_segment_stays(killed, tmp_path):
    seen, variables = set(), {HOME: tmp_path, "ACCEL_OPT_TIMEOUT": 60 if killed else 1}
    with ranks.started(2, "-c", LATE, **variables) as job:
        deadline = time.monotonic() + 60
        while job.poll() is None:
            assert time.monotonic() < deadline
            found = {process: process.segments() for process in processes.of(tmp_path)}
            seen.update(name for names in found.values() for name in names if "mpich" in name)
            if killed and (seen or time.monotonic() > deadline - 55):  # Open MPI makes none this early.
                time.sleep(0.5)
                job.kill()
            time.sleep(0.1)
        output = job.communicate(timeout=60)[0]
    assert job.returncode != 0 and (killed or "not every rank started within 1 s" in output), output
    assert poll(lambda: not processes.of(tmp_path), 10) and not any(Path(name).exists() for name in seen)


def test_a_command_does_not_wait_for_ever_for_a_rank_that_stops_on_its_way_out():
    code = """
    import os, signal
    from accel_opt.sync import ending, waiting, world

    rank, waiting._START_UP, os.environ["ACCEL_OPT_TIMEOUT"] = world().rank, 0, "0.3"
    ending.bound_the_exit()
    if rank:
        os.kill(os.getpid(), signal.SIGSTOP)
    """
    assert ranks.run_code(2, code, timeout=60)[0] != 0


def test_time_for_which_a_process_stands_still_does_not_count(monkeypatch):
    monkeypatch.setattr(waiting, "LONGEST_GAP", 0.01)
    naps = [0.2, 0.2]
    assert poll(lambda: not naps, 0.1, check=lambda: time.sleep(naps.pop()))
    assert not poll(lambda: False, 0.1)
