"""Other folders for the libraries that write to HOME when they are imported, where they cannot."""

import contextlib
import os
import shlex
import tempfile
from pathlib import Path

from accel_opt._aesara_import import set_in_rc_file


def move_compile_folders() -> None:
    """Or Aesara and PyTensor fail to load. A folder that the user has chosen, by a flag or in an rc file, stays."""
    for library in ("aesara", "pytensor"):
        if _can_write(f".{library}"):
            continue
        if any(set_in_rc_file(library, "global", option) for option in ("base_compiledir", "compiledir")):
            continue
        variable = f"{library.upper()}_FLAGS"
        with contextlib.suppress(OSError):  # With no temporary folder either, the library names what it cannot make.
            # A child, which may be on another node, checks for itself the folder that its parent chose.
            flags = os.environ.get(variable, "").replace(_flag(_stand_in() / library), "").strip(",")
            if "compiledir" not in flags:
                os.environ[variable] = f"{flags},{_flag(_private(_stand_in()) / library)}".lstrip(",")


def move_matplotlibs_folder() -> None:
    """Or it warns, and looks for fonts anew in every process."""
    if not (_can_write(".config") or os.environ.get("MPLCONFIGDIR") or os.environ.get("XDG_CONFIG_HOME")):
        with contextlib.suppress(OSError):
            os.environ["MPLCONFIGDIR"] = str(_private(_stand_in()) / "matplotlib")


def _can_write(name: str) -> bool:
    home = Path(os.path.expanduser("~"))  # noqa: PTH111  (Path.home raises for a user who has none)
    return os.access(home / name if os.access(home / name, os.F_OK) else home, os.W_OK)


def _stand_in() -> Path:
    return Path(tempfile.gettempdir(), f"accel-opt-{os.geteuid()}")


def _flag(folder: Path) -> str:
    return f"base_compiledir={shlex.quote(str(folder))}"


def _private(folder: Path) -> Path:
    """The libraries load code from it. If it is not this user's alone, a new one takes its place."""
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if folder.is_symlink() or status.st_uid != os.geteuid() or status.st_mode & 0o022:
        return Path(tempfile.mkdtemp(prefix="accel-opt-"))
    return folder
