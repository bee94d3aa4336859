"""Where compiled programs are kept, and what becomes of damaged and old ones."""

import os
import stat

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from accel_opt._cache import private_folder
from accel_opt.experiment.compile_cache import use_compile_cache
from tests import ranks

pytestmark = pytest.mark.filterwarnings("error:Error (reading|writing) persistent")


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A new HOME, and a JAX that has no cache yet."""
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    names = (
        "jax_compilation_cache_dir",
        "jax_persistent_cache_min_compile_time_secs",
        "jax_compilation_cache_max_size",
    )
    before = {name: jax.config.values[name] for name in names}
    jax.config.update("jax_compilation_cache_dir", None)
    reset_cache()
    yield tmp_path
    for name, value in before.items():
        jax.config.update(name, value)
    reset_cache()


def run(factor=3):
    """As a new process would. To JAX each call's function is a new one."""
    jax.config.update("jax_compilation_cache_dir", None)
    reset_cache()
    use_compile_cache()
    assert jax.jit(lambda x: factor * x + 1)(np.float32(2)) == 2 * factor + 1


def entries(home):
    return set(home.glob(".cache/accel-opt/*/*lambda*-cache"))


def time_of_use(entry):
    return entry.with_name(entry.name.replace("-cache", "-atime"))


def test_a_program_is_kept_privately_and_found_again(home):
    run()
    [entry] = entries(home)
    assert [stat.S_IMODE(folder.stat().st_mode) for folder in entry.parents[:2]] == [0o700] * 2
    written, used = entry.stat().st_mtime_ns, time_of_use(entry).read_bytes()
    run()
    assert entry.stat().st_mtime_ns == written and time_of_use(entry).read_bytes() != used


def test_a_damaged_entry_costs_a_warning_and_a_compilation(home):
    run()
    [entry] = entries(home)
    for length in (entry.stat().st_size // 2, 4, 0):
        os.truncate(entry, length)
        with pytest.warns(UserWarning, match="Error reading persistent"):
            run()


def test_an_entry_that_a_kill_left_unfinished_is_replaced_and_blocks_no_other(home):
    run()
    [entry] = entries(home)
    os.truncate(entry, 4)
    time_of_use(entry).unlink()
    run(factor=5)
    run()
    assert len(entries(home)) == 2 and entry.stat().st_size > 4


def test_processes_share_the_cache(home):
    code = """
        import warnings, jax, numpy as np, accel_opt as ao
        from accel_opt.experiment.compile_cache import use_compile_cache
        warnings.filterwarnings("error", "Error (reading|writing) persistent")
        world = ao.world()
        use_compile_cache()
        for factor in range(2, 12):
            world.barrier()
            assert jax.jit(lambda x: factor * x)(np.float32(2)) == 2 * factor
    """
    assert ranks.run_code(2, code, HOME=home, XDG_CACHE_HOME=home / ".cache") == (0, "")
    assert len(entries(home)) == 10


def test_a_folder_that_others_may_write_to_is_not_used(home, monkeypatch):
    folder = private_folder("xla")
    for path in (folder, folder.parent):
        path.chmod(0o770)
        assert private_folder("xla") is None
        path.chmod(0o700)
    assert private_folder("xla") == folder
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert private_folder("xla") is None


def test_without_a_home_to_write_to_programs_are_compiled_and_not_kept(home):
    home.chmod(0o500)
    if os.access(home, os.W_OK):  # Root may write anywhere, but not below a file.
        (home / ".cache").touch()
    run()
    assert jax.config.jax_compilation_cache_dir is None


def test_the_users_own_cache_is_left_as_it_is(home, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(home / "mine"))
    use_compile_cache()
    assert jax.config.jax_compilation_cache_dir is None and not list(home.iterdir())


def test_the_size_is_limited_and_the_longest_unused_go(home):
    run()
    assert jax.config.values["jax_compilation_cache_max_size"] == 64 << 20
    [first] = entries(home)
    jax.config.update("jax_compilation_cache_max_size", int(2.5 * first.stat().st_size))
    run(factor=5)
    [second] = entries(home) - {first}
    run()
    run(factor=7)
    assert len(entries(home)) == 2 and first.exists() and not second.exists()
