"""Where machine code is kept between processes."""

import contextlib
import hashlib
import os
import platform
import re
from pathlib import Path


def _processor() -> str:
    """Nodes may share a home folder, and one node's machine code may not run on another."""
    with contextlib.suppress(OSError):
        if flags := re.search(r"^(flags|Features)\s*:.*$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return flags[0]
    return platform.machine()


def private_folder(kind: str) -> Path | None:
    """The cache is code that will run, so nobody else may be able to write to it. None if there is no such place."""
    try:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "accel-opt"
        folder = home / f"{kind}-{hashlib.sha256(_processor().encode()).hexdigest()[:12]}"
        for path in (home, folder):
            path.mkdir(0o700, parents=True, exist_ok=True)
            if path.stat().st_uid != os.geteuid() or path.stat().st_mode & 0o022:
                return None
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None
