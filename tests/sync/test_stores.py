"""Both stores, on real ranks."""

import re
import socket
from types import SimpleNamespace

import pytest

from accel_opt.sync.address import meeting_point
from accel_opt.sync.privacy import mpi_settings
from accel_opt.sync.stores import Schema
from tests import ranks

pytestmark = pytest.mark.graphless
both_stores = pytest.mark.parametrize("store", ["shared_memory", "server"])

SCRIPT = """
import os, signal, time
from accel_opt.sync import world
from tests.ranks import message_of
from tests.sync.store_cases import ONES, Push, add, join, leave

w = world()
"""


@pytest.fixture(scope="module")
def job():
    return ranks.results(4, "tests.sync.store_cases")


@both_stores
def test_4_workers_of_500_pushes_lose_no_update(job, store):
    for rank in job[store]:
        many = rank["many"]
        assert (many["values"], many["clock"]) == ([500 * (1 + 2 + 3 + 4)], 2000)
        assert many["counts"] == [2000, 2000, 0, 200]


@both_stores
def test_a_tally_is_atomic_and_a_snapshot_is_whole(job, store):
    assert sorted(total for rank in job[store] for total in rank["many"]["totals"]) == list(range(1, 201))
    assert [rank["many"]["torn"] for rank in job[store]] == [0] * 4


@both_stores
def test_a_push_beyond_the_bound_is_dropped_and_its_worker_refreshed(job, store):
    turns = [rank["turns"] for rank in job[store]]
    assert [rank[:3] for rank in turns] == [[0, True, 1], [1, True, 2], [2, False, 2], [2, False, 2]]
    assert turns[0][3] == [2, 2, 2, 0]


@both_stores
def test_pushes_go_on_while_rank_0_computes(job, store):
    assert job["busy_host"][0][store] == [3, 15]


def test_shared_memory_has_no_name_that_could_be_left_behind(job):
    assert job["files"] == [["/memfd:accel-opt (deleted)"]] * 4


def test_free_chunks_come_first_and_the_wait_for_a_lock_ends(job):
    holder, waiter = job["held_chunk"][:2]
    assert holder["visited"] == [0, 142, 285, 428, 571, 714, 857]
    assert waiter["visited"] == holder["visited"][1:]
    assert "rank 1 timed out after 0.2 s waiting for the lock on chunk 0" in waiter["failure"]


def test_closing_waits_for_as_long_as_others_work(job):
    assert job["late_finisher"] == [50] * 4


def test_ranks_with_different_options_are_refused(job):
    assert all("differ in the asynchronous strategy's options" in message for message in job["disagreement"])


def test_across_nodes_the_job_starts_a_server():
    code = """
w._divide(w._comm.Split(w.rank))
member = join(w, "auto")
member.store.push(Push(ONES, 0))
refusal = message_of(join, w, "shared_memory")
print(w.gather([w.local_size, type(member.store).__name__, leave(member).rows.min(), "one node" in refusal]))
"""
    status, output = ranks.run_code(2, SCRIPT + code)
    assert status == 0 and str([[1, "RemoteStore", 2.0, True]] * 2) in output, output


@pytest.mark.parametrize(
    ("store", "fault", "message"),
    [
        ("shared_memory", "os.kill(os.getpid(), signal.SIGKILL)", "(?i)killed|signal 9"),
        ("server", "raise SystemExit", r"rank 0 exited while rank 1 waited for it in close\(\)"),
        ("shared_memory", "time.sleep(100)", r"rank 1 timed out after 1 s in close\(\)"),
    ],
)
def test_a_rank_that_dies_leaves_or_hangs_ends_the_job(store, fault, message):
    code = f"""
member = join(w, "{store}")
if w.rank == 0:
    {fault}
w._watch.timeout = {1 if "timed out" in message else 60}
leave(member)
"""
    status, output = ranks.run_code(2, SCRIPT + code, timeout=90)
    assert status != 0 and re.search(message, output), output


@pytest.mark.parametrize(("length", "chunks", "count"), [(10, 1, 1), (10, 3, 3), (10, 10, 10), (10**6, 10**6, 64)])
def test_chunks_are_near_equal_and_cover_the_vector(length, chunks, count):
    spans = Schema(length=length, dtype="float32", n_chunks=chunks).spans
    assert [span.start for span in spans] + [length] == [0] + [span.stop for span in spans]
    assert len(spans) == count and {span.stop - span.start - length // count for span in spans} <= {0, 1}


def test_the_job_listens_at_the_one_address_that_the_other_hosts_know(monkeypatch):
    def point(*others, chosen=""):
        """Rank 0 is on host a. Each other rank has a host, and what it finds for a."""
        answers = iter([[[host, None] for host, _ in others], [found for _, found in others]])
        monkeypatch.setenv("ACCEL_OPT_HOST", chosen)
        return meeting_point(SimpleNamespace(rank=0, gather=lambda value, name: [value, *next(answers)]))

    monkeypatch.setattr(socket, "gethostname", lambda: "a")
    assert point(("a", [])) == "127.0.0.1"
    assert point(("a", []), ("b", ["127.0.0.3"]), ("c", ["127.0.0.3"])) == "127.0.0.3"
    assert point(("b", None), chosen="127.0.0.2") == "127.0.0.2"
    for others in ([("b", [None])], [("b", ["127.0.0.3"]), ("c", ["127.0.0.4"])]):
        with pytest.raises(ValueError, match="no single address for a.*ACCEL_OPT_HOST"):
            point(*others)


def test_mpi_stays_on_loopback_only_if_the_job_has_one_node_and_the_user_says_nothing():
    one, two = ({"PMI_SIZE": "2", "MPI_LOCALNRANKS": local} for local in "21")
    assert mpi_settings(one) == {"UCX_TLS": "^sysv", "UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo"}
    assert mpi_settings(two) == mpi_settings({}) == {"UCX_TLS": "^sysv"}
    assert mpi_settings(one | {"UCX_TLS": "rc", "FI_PROVIDER": "verbs"}) == {}


def test_the_files_in_shared_memory_are_the_owners_alone():
    code = """
        import os, re
        from pathlib import Path
        os.umask(0)
        from accel_opt.sync import world
        from accel_opt.sync.stores import Schema
        from accel_opt.sync.stores.shared_memory import SharedMemoryStore

        def say_umask(call):
            def said(*arguments, **options):
                print("umask", re.search(r"Umask:\\s*(\\d+)", Path("/proc/self/status").read_text())[1], flush=True)
                return call(*arguments, **options)
            return said

        from types import SimpleNamespace
        from accel_opt.sync import job
        from accel_opt.sync.transports import window
        job._start_mpi = say_umask(job._start_mpi)
        ranks = world()
        store = SharedMemoryStore.among(ranks, Schema(length=4, dtype="float32"), None)
        assert os.fstat(store._file.fileno()).st_mode & 0o777 == 0o600
        mpi = ranks._mpi
        allocating = SimpleNamespace(Allocate_shared=say_umask(mpi.Win.Allocate_shared))
        ranks._mpi = SimpleNamespace(Win=allocating, MODE_NOCHECK=mpi.MODE_NOCHECK)
        window.allocate(ranks, 64, "a window")
        assert os.umask(0) == 0
        segments = [line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()]
        assert all(row[2].endswith("00") for row in segments if row[4] == str(os.getpid())), segments
    """
    status, output = ranks.run_code(2, code)
    assert status == 0 and output.count("0077") == 4, output
