"""The child processes that run a sweep's trials. Settings reach them in files, past no shell."""

import contextlib
import json
import multiprocessing.connection
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence

from accel_opt.experiment.config import ConfigError, InUseError
from accel_opt.experiment.locks import Pulse
from accel_opt.experiment.run_folder import Record
from accel_opt.experiment.sweep.folder import ALONE, Status, TrialFolder
from accel_opt.experiment.sweep.packing import Lease
from accel_opt.rl import memory
from accel_opt.sync import launcher, placement
from accel_opt.sync.ending import signal_when_orphaned

# Launchers pass this one on to their ranks and wait, whereas Open MPI follows SIGTERM with SIGKILL in a second.
_SAVE_AND_STOP = signal.SIGUSR1
# The ranks stay on this node and on the trial's cores, even inside an allocation or with more ranks than cores.
_LAUNCHER_DEFAULTS = {
    "HYDRA_LAUNCHER": "fork",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def find_mpirun() -> str:
    if found := launcher.which_mpirun():
        return found
    raise ConfigError("Trials of several ranks need mpirun. Load your cluster's MPI, or install the extra `mpich`.")


def environment(lease: Lease, ranks: int) -> dict[str, str]:
    variables = launcher.outside_the_job() if launcher.announced_size() else dict(os.environ)
    variables["PYTHONUNBUFFERED"] = "1"
    variables[memory.SHARE] = str(lease.memory)
    if lease.gpus:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(lease.gpus)
    if lease.gpu_share:
        placement.share_gpu(lease.gpu_share, variables)
    return _LAUNCHER_DEFAULTS | variables if ranks > 1 else variables


def train_command(folder: TrialFolder, ranks: int) -> list[str]:
    command = [*([find_mpirun(), "-n", str(ranks)] if ranks > 1 else []), sys.executable, "-P", "-m"]
    if folder.function():
        return [*command, f"{__package__}.function_trial", str(folder.path.absolute())]
    return [*command, "accel_opt", "train", str(folder.config_file.absolute()), "--out", str(folder.path.absolute())]


class Process:
    """A child on a lease, and the trials that it has been given."""

    _child: subprocess.Popen[bytes]
    _pulse: Pulse

    def __init__(self, command: list[str], lease: Lease) -> None:
        self.lease, self._command, self._stopped, self._stuck = lease, command, False, False
        #: By name, the trials under way, with the summaries that they had before.
        self._given: dict[str, tuple[TrialFolder, Record | None]] = {}

    def _take(self, folders: Sequence[TrialFolder]) -> None:
        cores, gpus = self.lease.cores, self.lease.gpus
        place = f"cores {list(cores)}" + (f", GPUs {list(gpus)}" if gpus else "")
        for folder in folders:
            folder.clear_marks()
            with folder.output_file.open("a", encoding="utf-8", errors="replace") as output:
                print(f"== {time.strftime('%F %T')}, {place}: {shlex.join(self._command)}", file=output)
        self._given = {folder.path.name: (folder, folder.summary()) for folder in folders}

    def _start(self, folder: TrialFolder, ranks: int, stdin: int) -> None:
        parent = os.getpid()

        def prepare() -> None:
            signal.signal(_SAVE_AND_STOP, signal.SIG_DFL)
            os.sched_setaffinity(0, self.lease.cores)
            # Even a sweep that is killed outright leaves no trial training, and loses none of their steps.
            signal_when_orphaned(_SAVE_AND_STOP, parent)

        with folder.output_file.open("ab") as output:
            # In a session of its own, a trial hears of Ctrl-C once, from the sweep.
            self._child = subprocess.Popen(
                self._command,
                env=environment(self.lease, ranks),
                stdin=stdin,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=prepare,
            )

    @property
    def folders(self) -> list[TrialFolder]:
        return [folder for folder, _ in self._given.values()]

    @property
    def is_over(self) -> bool:
        """Whether it has exited, and all of its trials have been reaped."""
        return self._child.returncode is not None and not self._given

    def stop(self) -> None:
        """Ask once for checkpoints and an end."""
        if not self._stopped:
            self._stopped = True
            self._child.send_signal(_SAVE_AND_STOP)

    def kill(self) -> None:
        self._stopped = True
        if self._child.poll() is None:
            os.killpg(self._child.pid, signal.SIGKILL)

    def reap(self) -> dict[str, Status | None]:
        """By name, the trials that have ended since the last call. None is for one that needs a process of its own."""
        exited = self._child.poll()
        codes = self._reported()
        if exited is not None:
            codes = dict.fromkeys(self._given, exited) | codes
        elif self._given and self._pulse.has_stopped():
            self._stuck = True
            self.kill()
        return {name: self._outcome(*self._given.pop(name), code) for name, code in codes.items()}

    def _reported(self) -> dict[str, int]:
        """Those that have ended before the process, with their statuses."""
        return {}

    def _outcome(self, folder: TrialFolder, earlier: Record | None, code: int) -> Status | None:
        status, summary = folder.status(), folder.summary()
        if status.state == "done" or (summary and summary != earlier and status.state != "running"):
            return status
        if self._stopped and not self._stuck:
            return folder.progress("interrupted")
        if status.state == "running" and code == InUseError.STATUS:
            return status  # Another process got there first.
        if self._stuck:
            error = f"Killed after {self._pulse.limit:g} s without a sign of life (ACCEL_OPT_TIMEOUT)"
        elif code < 0:
            error = f"Ended by signal {-code} ({signal.strsignal(-code)})"
        else:
            error = folder.last_words() or f"Exit status {code}"
        try:
            folder.record_failure(error)
        except OSError as also:
            error += f" (not recorded: {also.strerror})"
        return folder.progress("failed", error)


class Attempt(Process):
    """One trial in a process of its own, or under mpirun."""

    def __init__(self, folder: TrialFolder, ranks: int, lease: Lease, pause_at: int | None = None) -> None:
        super().__init__(train_command(folder, ranks) + ([f"--pause-at={pause_at}"] if pause_at else []), lease)
        self._pulse = Pulse(folder.lock_file)
        self._take([folder])
        self._start(folder, ranks, subprocess.DEVNULL)


class Worker(Process):
    """Trains trials of one group, a job at a time. worker.py is its other half."""

    def __init__(self, first: TrialFolder, lease: Lease) -> None:
        """Until it has a job, its output goes to the log of ``first``."""
        super().__init__([sys.executable, "-P", "-m", f"{__package__}.worker"], lease)
        #: It can be read when there is news of a trial.
        self.socket, theirs = socket.socketpair()
        self._heard, self._dismissed, self._begun = b"", False, set[str]()
        with theirs:
            self._start(first, 1, theirs.fileno())
        self.socket.setblocking(False)

    @property
    def is_idle(self) -> bool:
        return not (self._given or self._dismissed or self._stopped) and self._child.returncode is None

    def give(self, folders: Sequence[TrialFolder], pause_at: int | None) -> None:
        self._pulse, self._begun = Pulse(folders[0].output_file), set()
        self._take(folders)
        job = {"folder": str(folders[0].path.absolute().parent), "trials": list(self._given), "pause_at": pause_at}
        self.socket.settimeout(self._pulse.limit)
        with contextlib.suppress(OSError):  # It has died or is stuck, which ``reap`` will find.
            self.socket.sendall(json.dumps(job).encode() + b"\n")
        self.socket.setblocking(False)

    def dismiss(self) -> None:
        """It gets no further job, and so exits."""
        self._dismissed = True
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def stop(self) -> None:
        super().stop()
        self.dismiss()

    def _reported(self) -> dict[str, int]:
        with contextlib.suppress(OSError):
            while data := self.socket.recv(1 << 16):
                self._heard += data
        if self._child.returncode is not None:
            self.socket.close()
        *lines, self._heard = self._heard.split(b"\n")
        news = dict(map(json.loads, lines))
        self._begun |= news.keys()
        return {name: status for name, status in news.items() if status is not None}

    def _outcome(self, folder: TrialFolder, earlier: Record | None, code: int) -> Status | None:
        """A trial that it never reached is queued again, unless it reached none, and so would fail again."""
        if folder.path.name not in self._begun:
            if self._stopped and not self._stuck:
                return folder.status()
            if self._begun:
                return folder.progress("queued")
        return None if code == ALONE else super()._outcome(folder, earlier, code)


def wait_for_news(processes: Iterable[Process], seconds: float) -> None:
    """So long at most. A worker that has ended a trial should not wait for its next."""
    busy = [process.socket for process in processes if isinstance(process, Worker) and process.folders]
    if multiprocessing.connection.wait(busy, seconds):
        time.sleep(0.001)  # One that is exiting stays readable.
