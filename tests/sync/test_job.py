import os

import jax
import numpy as np
import pytest

from accel_opt.sync import launcher, placement
from tests import ranks

pytestmark = pytest.mark.graphless
SIZE = "import accel_opt as ao, sys; print('size', ao.world().size, 'mpi4py.MPI' in sys.modules)"


@pytest.fixture(scope="module")
def job():
    return ranks.results(3, "tests.sync.job_cases")


def test_collectives_and_placement(job):
    assert [rank[:3] for rank in job["identity"]] == [[0, 3, 0], [1, 3, 1], [2, 3, 2]]
    allowed = os.sched_getaffinity(0)
    assert all(set(cores) <= allowed and len(cores) == max(1, len(allowed) // 3) for *_, cores in job["identity"])
    assert job["gather"] == [[0, 300, 600]] * 3
    assert job["broadcast"] == [[[0, 3], [1, 4], [2, 5]]] * 3
    assert job["sum"][0] == job["sum"][1] == job["sum"][2]
    expected = sum(np.random.default_rng(rank).normal(size=100_003) for rank in range(3))
    np.testing.assert_allclose(job["sum"][0], expected[::1000], atol=1e-6)


def test_threads_follow_a_ranks_cores(job):
    for (*_, cores), threads in zip(job["identity"], job["threads"], strict=True):
        assert threads["cores"] == [cores]
        if jax.__version_info__ >= (0, 10):  # 0.7 does not name its threads.
            assert threads["xla"] == len(cores)


def test_a_large_broadcast_goes_in_pieces(job):
    assert job["broadcast_in_pieces"] == [{"arrays": [[0, 1, 2, 3, 4, 5], []], "pieces": [20, 20, 8]}] * 3


def test_a_caught_time_out_leaves_mpi_its_buffers(job):
    impatient, *late = job["caught_time_out"]
    assert [("timed out" in message, kept) for message, kept in impatient] == [(True, True)] * 2
    assert late == [[["nothing raised", False]] * 2] * 2


def test_mpi_for_one_thread_only_is_refused():
    status, output = ranks.run_code(2, "import accel_opt as ao; ao.world()", MPI4PY_RC_THREAD_LEVEL="funneled")
    assert status != 0 and "Set mpi4py.rc.thread_level to 'serialized'" in output


def test_pinning_stays_within_a_taskset_and_mpi_is_ended_by_whoever_started_it():
    core = max(os.sched_getaffinity(0))
    code = f"""
        import atexit, mpi4py, os, sys, accel_opt
        mpi4py.rc.initialize = False
        atexit.register(lambda: sys.stdout.write(f"ended {{mpi4py.MPI.Is_finalized()}}\\n"))
        os.sched_setaffinity(0, [{core}])
        accel_opt.world()
        assert os.sched_getaffinity(0) == {{{core}}}
    """
    assert ranks.run_code(2, code) == (0, "ended True\n" * 2)


@pytest.mark.parametrize("variable", ["OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_copies_that_each_see_size_1_are_refused(variable):
    status, output = ranks.run_code(None, SIZE, **{variable: 4})
    assert status != 0
    assert "started 4 copies" in output and "size 1" in output and "Use the mpirun" in output


def test_one_process_inside_an_allocation_runs_without_mpi():
    assert ranks.run_code(None, SIZE, SLURM_NTASKS=4, SLURM_PROCID=0) == (0, "size 1 False\n")


def test_a_child_keeps_the_users_open_mpi_settings_but_not_a_ranks():
    settings = {"OMPI_MCA_btl": "tcp,self", "HOME": "/"}
    assert launcher.outside_the_job(settings | {"PMI_RANK": "1"}) == settings
    assert launcher.outside_the_job(settings | {"OMPI_COMM_WORLD_SIZE": "2"}) == {"HOME": "/"}


def test_asking_for_a_gpu_without_one_is_an_error():
    code = "import accel_opt as ao; ao.world().use_device('gpu')"
    status, output = ranks.run_code(None, code, CUDA_VISIBLE_DEVICES="")
    assert status != 0 and "device is 'gpu', but JAX has none" in output


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [
        ([[4, 5, 6, 7, 8]] * 2, [[4, 5], [6, 7]]),
        ([[2, 3]] * 3, [[2], [3], [2]]),
        ([[0, 1], [2, 3], [0, 1]], [[0], [2, 3], [1]]),
    ],
)
def test_cores(allowed, expected):
    assert [placement.cores_for(rank, allowed) for rank in range(len(allowed))] == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["2,3"] * 3, [(0, 2), (1, 1), (0, 2)]),
        (["GPU-a, GPU-b"] * 2, [(0, 1), (1, 1)]),
        (["0", "1"], [(0, 1), (0, 1)]),
        (["MIG-a,MIG-b"] * 3, [(0, 2), (0, 1), (0, 2)]),
        (["", "-1", "1,-1,2"], [None, None, (0, 1)]),
    ],
)
def test_gpus(settings, expected):
    visible = [placement.visible_gpus({"CUDA_VISIBLE_DEVICES": setting}) for setting in settings]
    gpus = [placement.gpu_for(rank, visible) for rank in range(len(visible))]
    assert [gpu and (gpu.index, gpu.sharers) for gpu in gpus] == expected


def test_hyperthreads_of_one_core_go_to_one_rank():
    """Two sockets of two cores, numbered as Linux does: 4 to 7 are the second threads of 0 to 3."""
    locations = {core: (core % 4 // 2, core % 2) for core in range(8)}
    assert [placement.cores_for(rank, [range(8)] * 2, locations) for rank in range(2)] == [[0, 1, 4, 5], [2, 3, 6, 7]]


@pytest.mark.parametrize(
    ("usable", "sharers"), [([["nvidia2"], ["nvidia3"]], 1), ([["nvidia2", "nvidia3"]] * 2, 2), ([[], []], 2)]
)
def test_ranks_that_each_see_a_gpu_0_share_it_only_if_it_is_the_same(usable, sharers):
    visible = [placement.identify(["0"], files) for files in usable]
    assert [placement.gpu_for(rank, visible) for rank in range(2)] == [placement.Gpu(0, sharers)] * 2


FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"


@pytest.mark.parametrize(
    ("gpu", "environ", "overlaps", "visible", "added"),
    [
        (None, {}, False, None, {}),
        (None, {"JAX_CPU_ENABLE_ASYNC_DISPATCH": "True"}, True, None, {}),
        (None, {"JAX_CPU_ENABLE_ASYNC_DISPATCH": "0"}, False, None, {}),
        ((1, 1), {}, False, "1", {}),
        ((1, 1), {"JAX_CUDA_VISIBLE_DEVICES": "0,2"}, False, "0,2", {}),
        ((0, 1, "MIG-b"), {"CUDA_VISIBLE_DEVICES": "MIG-a,MIG-b"}, False, "0", {"CUDA_VISIBLE_DEVICES": "MIG-b"}),
        ((0, 3), {}, False, "0", {FRACTION: "0.250"}),
        ((0, 3), {FRACTION: "0.1"}, False, "0", {}),
        ((0, 3), {"XLA_CLIENT_MEM_FRACTION": "0.1"}, False, "0", {}),  # JAX refuses the two together.
    ],
)
def test_jax_gets_one_gpu_and_a_share_of_it_unless_the_user_has_chosen(
    gpu, environ, overlaps, visible, added, monkeypatch
):
    settings = {}
    monkeypatch.setattr(os, "environ", dict(environ))
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    placement.prepare_jax(gpu and placement.Gpu(*gpu))
    assert settings.keys() <= jax.config.values.keys()
    at_start, before = {}, jax.config.values["jax_cpu_enable_async_dispatch"]
    monkeypatch.setattr(jax, "local_devices", lambda **_: at_start.update(settings | at_start) or [None])
    placement.select_device("auto", None)
    assert (at_start["jax_cpu_enable_async_dispatch"], settings.get("jax_cuda_visible_devices")) == (overlaps, visible)
    assert settings["jax_cpu_enable_async_dispatch"] == before
    assert os.environ == environ | added
