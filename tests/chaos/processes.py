"""Finds a trial's processes and shared memory in /proc, and nobody else's."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from tests.chaos.switchboard import HOME

_LAUNCHERS = ("mpirun", "mpiexec", "hydra", "orte", "prte")


class Process(NamedTuple):
    pid: int
    role: str

    def __repr__(self):
        return f"{self.role} {self.pid}"

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def _read(self, name):
        try:
            return Path(f"/proc/{self.pid}/{name}").read_text(errors="replace")
        except OSError:
            return ""

    def segments(self):
        return set(re.findall(r"(/dev/shm/\S+)$", self._read("maps"), re.MULTILINE))

    def usage(self):
        """Its resident bytes other than mapped files, its descriptors and its threads. None once it has ended."""
        status = dict(re.findall(r"(\w+):\s+(\d+)", self._read("status")))
        with contextlib.suppress(OSError, KeyError):
            descriptors = len(list(Path(f"/proc/{self.pid}/fd").iterdir()))
            return 1024 * (int(status["RssAnon"]) + int(status["RssShmem"])), descriptors, int(status["Threads"])
        return None


def _role(words):
    if Path(words[0]).name.startswith(_LAUNCHERS):
        return "launcher"
    if "envs.remote" in " ".join(words):
        return "environment"
    kinds = {"--connect": "worker", "serve": "server", "sweep": "sweep", "train": "rank"}
    return next((role for word, role in kinds.items() if word in words), "stranger")


def of(home):
    """The living processes of the trial in that folder, oldest first. Orphans count too."""
    mark, found = f"{HOME}={home}".encode(), []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if mark in (folder / "environ").read_bytes().split(b"\0"):
                words = (folder / "cmdline").read_text(errors="replace").split("\0")
                found.append(Process(int(folder.name), _role(words)))
    return sorted(found)


def system_v_segments(creators):
    rows = [line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
    return [f"System V segment {row[1]}" for row in rows if int(row[4]) in creators]
