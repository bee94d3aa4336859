"""Keeps compiled programs between runs, so that a run or a sweep's trial starts sooner."""

import contextlib
import hashlib
import os
import platform
import re
from pathlib import Path

import jax

_MOST_BYTES = 256 << 20


def _processor() -> str:
    """Nodes may share a home folder, and one node's machine code may not run on another."""
    with contextlib.suppress(OSError):
        if flags := re.search(r"^(flags|Features)\s*:.*$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return flags[0]
    return platform.machine()


def private_folder() -> Path | None:
    """The cache is code that will run, so nobody else may be able to write to it. None if there is no such place."""
    try:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "accel-opt"
        folder = home / f"xla-{hashlib.sha256(_processor().encode()).hexdigest()[:12]}"
        for path in (home, folder):
            path.mkdir(0o700, parents=True, exist_ok=True)
            if path.stat().st_uid != os.geteuid() or path.stat().st_mode & 0o022:
                return None
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None


def use_compile_cache() -> None:
    """Call it before anything is compiled. A cache that the user has given JAX is left as it is."""
    if not os.environ.get("JAX_COMPILATION_CACHE_DIR") and (folder := private_folder()):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
