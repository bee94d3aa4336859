"""Keeps compiled programs between runs, so that a run or a sweep's trial starts sooner."""

import contextlib
import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from accel_opt._cache import private_folder

# JAX looks at every entry whenever it adds one, so a larger cache makes each new program slower to store.
_MOST_BYTES = 64 << 20
#: Those of JAX that ``use_compile_cache`` sets. JAX reads them once, and again only after ``reset_cache``.
SETTINGS = ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs", "jax_compilation_cache_max_size")


def _remove_unfinished_entries(folder: Path) -> None:
    """JAX 0.7 to 0.12 write an entry, and then its time of use in a second file.

    A kill or a full disk can leave the first without the second, and JAX then fails to store any other program.
    """
    with contextlib.suppress(OSError):
        names = {path.name for path in folder.iterdir()}
        for key in (name.removesuffix("-cache") for name in names if name.endswith("-cache")):
            if f"{key}-atime" not in names:
                (folder / f"{key}-cache").unlink(missing_ok=True)


def use_compile_cache() -> None:
    """A folder or a size that the user has given JAX is left as it is."""
    if os.environ.get("JAX_COMPILATION_CACHE_DIR") or jax.config.values["jax_compilation_cache_dir"]:
        return
    folder = private_folder("xla")
    if folder is None:
        return
    _remove_unfinished_entries(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # With a limit JAX also locks the folder, so that no process reads an entry while another writes it.
    if jax.config.values["jax_compilation_cache_max_size"] == -1:
        jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
    reset_cache()
