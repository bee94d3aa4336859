"""A job in which one rank goes wrong ends soon, says why, and leaves nothing behind."""

import itertools
import os
import re
import time
from pathlib import Path

import pytest

from tests import ranks

pytestmark = pytest.mark.graphless

SCRIPT = """
import os, re, signal, sys, time
import numpy as np
from sync import world
from sync.allreduce import AllReduce

import jax  # Slow, so before the waits, whose time-out may be short.

w, transport = world(), os.environ.get("TRANSPORT", "auto")
if transport == "xla":
    from sync.transports.xla import mesh_of

    mesh = mesh_of(w)
    psum = mesh.jit(mesh.total)

    def add(values):
        with mesh.watching("the gradient all-reduce"):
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
