"""The transports through host memory, on real ranks, and the rules that choose among all of them."""

import pytest

from accel_opt.sync import mesh
from accel_opt.sync.allreduce import choose_transport
from accel_opt.sync.transports.hierarchy import spans_by_node
from tests import ranks

pytestmark = pytest.mark.graphless


@pytest.fixture(scope="module", params=[3, 4])
def job(request):
    return ranks.results(request.param, "tests.sync.transport_cases")


def test_every_rank_gets_the_sum_and_the_same_bits(job):
    for name, first in job["sums"][0].items():
        for rank in job["sums"]:
            assert rank[name]["error"] < 5e-6 and rank[name]["covered"], name
            assert rank[name]["digest"] == first["digest"], name


def test_rounding_errors_are_fed_back(job):
    """bfloat16 has 8 bits. Without feedback, the average of equal sums would be as wrong as each."""
    for rank in job["rounding"]:
        for name, (each, average) in rank.items():
            assert 2**-13 < each < 2**-7 and average < each / 30, name


def test_the_choice_follows_the_nodes(job):
    for one_node, two_nodes, refusal, wrong, closed in job["choice"]:
        assert (one_node, two_nodes) == ("shared_memory", "hierarchical")
        assert "needs every rank on one node, but there are 2" in refusal
        assert "takes shape (5,), not (4,)" in wrong and "a sum is closed" in closed


def test_a_late_rank_is_booked_as_waiting(job):
    for rank in job["booking"][1:]:
        for name, seconds in rank.items():
            assert seconds["waiting"] > seconds["communication"] > 0, name


def test_a_window_is_freed_once_no_rank_views_it(job):
    assert all(rank["windows"] <= 3 and rank["kept"] for rank in job["dropped"])


def test_a_running_job_has_no_file_in_dev_shm(job):
    assert not any(job["files"])


def test_without_a_use_or_room_for_a_window():
    assert choose_transport("auto", [1, 1], has_room=True) == "mpi"
    assert choose_transport("auto", [4], has_room=False) == "mpi"
    with pytest.raises(ValueError, match="more room than /dev/shm has"):
        choose_transport("hierarchical", [2, 2], has_room=False)


def test_a_nodes_spans_adjoin():
    of_ranks, of_nodes = spans_by_node(7, [[0, 2], [1]])
    assert (of_ranks, of_nodes) == ([slice(0, 3), slice(6, 7), slice(3, 6)], [slice(0, 6), slice(6, 7)])


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        ({}, None),
        ({"sharers": 0}, "a rank has no GPU"),
        ({"sharers": 2}, "ranks share a GPU"),
        ({"mig": True}, "a rank's GPU is a MIG instance"),
        ({"sharers": 0, "setting": "1"}, None),
        ({"setting": "0"}, "ACCEL_OPT_MESH is 0"),
        ({"started": True}, "JAX had started before the ranks could join"),
    ],
)
def test_ranks_with_a_gpu_each_form_a_mesh(second, expected):
    first = {"setting": "", "sharers": 1, "mig": False, "started": False}
    assert mesh.obstacle([first, first | second]) == expected
