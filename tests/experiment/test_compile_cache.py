"""Where compiled programs are kept, and what becomes of damaged and old ones."""

import os
import stat
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from accel_opt.experiment.compile_cache import Programs, private_folder, use_compile_cache

pytestmark = pytest.mark.filterwarnings("error:Error (reading|writing) persistent")


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A new HOME, and a JAX that has no cache yet."""
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    names = ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs")
    before = {name: jax.config.values[name] for name in names}
    jax.config.update("jax_compilation_cache_dir", None)
    reset_cache()
    yield tmp_path
    for name, value in before.items():
        jax.config.update(name, value)
    reset_cache()


def run():
    """To JAX each call's function is a new one, as in a new process."""
    use_compile_cache()
    assert jax.jit(lambda x: 3 * x + 1)(np.float32(2)) == 7


def test_a_program_is_kept_privately_found_again_and_replaced_when_torn(home):
    run()
    [entry] = home.glob(".cache/accel-opt/*/*lambda*")
    assert [stat.S_IMODE(folder.stat().st_mode) for folder in entry.parents[:2]] == [0o700] * 2
    for length in (entry.stat().st_size // 2, 4, 0):
        os.truncate(entry, length)
        run()
        assert entry.stat().st_size > length
        os.utime(entry, (0, 0))
        inode = entry.stat().st_ino
        run()
        assert entry.stat().st_ino == inode and entry.stat().st_mtime > 0  # It was read, and not written.


def test_a_folder_that_others_may_write_to_is_not_used(home, monkeypatch):
    folder = private_folder()
    for path in (folder, folder.parent):
        path.chmod(0o770)
        assert private_folder() is None
        path.chmod(0o700)
    assert private_folder() == folder
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert private_folder() is None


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


def test_the_longest_unused_go_and_the_folder_is_seldom_read(tmp_path, monkeypatch):
    (tmp_path / ".left by a kill.partial").write_bytes(bytes(100))
    os.utime(tmp_path / ".left by a kill.partial", (0, 0))
    programs, scans, iterdir = Programs(tmp_path, most_bytes=8000), [], Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda path: scans.append(path) or iterdir(path))
    for number in range(200):
        programs.put(str(number), bytes(96))
        os.utime(tmp_path / f"{number}.program", (1 + number, 1 + number))
        assert programs.get("0") == bytes(96)
    programs.put("too large", bytes(8000))
    assert len(scans) == 20
    assert {path.stem for path in iterdir(tmp_path)} == {"0", *map(str, range(121, 200))}


def test_a_failed_write_leaves_nothing(tmp_path):
    (tmp_path / "key.program").mkdir()
    Programs(tmp_path).put("key", b"code")
    assert Programs(tmp_path).get("key") is None and [path.name for path in tmp_path.iterdir()] == ["key.program"]
