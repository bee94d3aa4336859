"""What importing does, and does not do, and which graph library it settles on."""

import importlib.util

import pytest

from tests import ranks

both_libraries = pytest.mark.skipif(not importlib.util.find_spec("aesara"), reason="needs both libraries")


def test_importing_starts_nothing():
    code = """
        import sys, accel_opt as ao
        assert not {"jax", "numpy", "mpi4py", "aesara", "pytensor"} & set(sys.modules)
        [getattr(ao, name) for name in ao.__all__]
        import accel_opt.cli, accel_opt.experiment.doctor, accel_opt.experiment.training, jax
        import accel_opt.experiment.sweeping, accel_opt.experiment.sweep.slurm_job
        assert "mpi4py.MPI" not in sys.modules and not jax._src.xla_bridge.backends_are_initialized()
    """
    assert ranks.run_code(None, code, PMI_SIZE=2) == (0, "")


@pytest.mark.graphless
def test_the_users_blas_flags_are_kept(tmp_path):
    code = "import os, accel_opt; print(os.environ['AESARA_FLAGS'])"
    (tmp_path / "rc").write_text("[blas]\nldflags=-lmine\n")
    for flags, rc, expected in [
        ("a=1", "none", "a=1,blas__ldflags="),
        ("a=1", "rc", "a=1"),
        ("blas__ldflags=x", "none", "blas__ldflags=x"),
    ]:
        assert ranks.run_code(None, code, AESARA_FLAGS=flags, AESARARC=tmp_path / rc) == (0, f"{expected}\n")


@both_libraries
def test_the_library_already_imported_is_chosen_and_the_other_refused():
    code = """
        import accel_opt as ao, pytensor.tensor as pt
        x = pt.dvector()
        print(ao.graph.lib.__name__, ao.compile_function([x], x[::-1] * 2)([1, 2]))
        import aesara.tensor as at
        ao.compile_function([], at.ones(2))
    """
    _, output = ranks.run_code(None, code, ACCEL_OPT_GRAPH="")
    assert "pytensor [4. 2.]" in output and "belongs to aesara, but this process uses pytensor" in output


@both_libraries
def test_with_both_imported_the_user_must_choose():
    code = "import accel_opt as ao, aesara, pytensor; print('using', ao.graph.lib.__name__)"
    assert "Set ACCEL_OPT_GRAPH" in ranks.run_code(None, code, ACCEL_OPT_GRAPH="")[1]
    assert "using aesara" in ranks.run_code(None, code, ACCEL_OPT_GRAPH="aesara")[1]


@pytest.mark.graphless
@pytest.mark.parametrize(
    "imports", ["sync, accel_opt as ao", "accel_opt as ao, accel_opt.rl.envs.remote, sync"], ids=["before", "after"]
)
def test_a_users_own_sync_stays_theirs(imports, tmp_path):
    (tmp_path / "sync.py").write_text("OWNER = 'the user'")
    code = f"import {imports}; print(ao.world().size, ao.RankError.__name__, sync.OWNER, hasattr(sync, 'job'))"
    assert ranks.run_code(None, code, cwd=tmp_path) == (0, "1 RankError the user False\n")
